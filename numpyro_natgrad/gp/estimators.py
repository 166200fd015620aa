"""A GPJax family's loss on one batch, at one value of its hyperparameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from gpjax.parameters import val
from jax import Array, lax

from numpyro_natgrad.core.estimators import Estimate, pull_back
from numpyro_natgrad.geometry import Dense, linalg
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.gp import chunks, projection, triangular
from numpyro_natgrad.gp.families import Family, combine, inducing_prior
from numpyro_natgrad.gp.holding import Holding, Stance
from numpyro_natgrad.gp.moments import RowMoments, inducing_moments, row_moments
from numpyro_natgrad.gp.projection import Inducing, Projection
from numpyro_natgrad.trees import dot


class BatchLoss(ABC):
    """An `Estimator` that is built for one value of `others`, and may be asked at no other."""

    prior: Inducing

    @abstractmethod
    def value(self, q: Dense) -> Array: ...

    @abstractmethod
    def natural_gradient(self, q: Dense) -> tuple[Array, Array, Array]:
        """The loss, g and H."""

    @abstractmethod
    def hyper_gradient(self, q: Dense) -> tuple[Array, Any]:
        """The loss, and its gradient by the hyperparameters."""

    def estimate(self, q: Product, others: Any) -> Estimate:
        loss, slope, curvature = self.natural_gradient(only_block(q))
        return Estimate(
            loss=loss,
            slope=slope.reshape(-1),
            curvatures=(curvature,),
            is_finite_at_mean=jnp.array(True),
            hessian_factors=None,
            hessian_times=lambda vector: curvature[0] @ vector,
        )

    def loss(self, q: Product, others: Any) -> Array:
        value, gradient = self.hyper_gradient(only_block(q))
        return value + dot(gradient, jax.tree.map(lambda x: x - lax.stop_gradient(x), others))

    def quick_loss(self, q: Product, others: Any) -> Array:
        return self.value(only_block(q))


def only_block(q: Product) -> Dense:
    (block,) = q.blocks
    assert isinstance(block, Dense)
    return block


def predicted_gain(q: Dense, slope: Array, curvature: Array) -> Array:
    """The nats that a full step would gain, were the loss quadratic: ½‖g‖² + ¼‖G‖²."""
    return (slope**2).sum() / 2 + (q.excess(curvature) ** 2).sum() / 4


class _Rows(NamedTuple):
    projection: Projection
    cross: Array  # K(Z, X)
    weights: Array
    pull: Callable[[Any], Any]  # from a gradient by the rows' moments to one by the hyperparameters
    expected_loss: Callable[..., Array]  # of the means, the variances and the hyperparameters


class FusedElbo(BatchLoss):
    """The negative ELBO, from kernel matrices that are built and factorised once.

    A batch too large for that is visited in chunks, whose rows are projected at each visit.
    """

    def __init__(
        self, holding: Holding, hypers: Any, rest: Any, data: Any, floor: Array | None
    ) -> None:
        self._holding, self._hypers, self._rest = holding, hypers, rest
        self._data, self._floor = data, floor
        (mean, gram), self._pull = self._moments(inducing_moments)
        prior = Inducing(mean, linalg.cholesky(gram))
        self.prior = prior if hypers is None else prior.inverted()
        self._chunk_rows = chunks.most_rows(len(mean))
        self._rows = self._project(data, True) if data.n <= self._chunk_rows else None

    def value(self, q: Dense) -> Array:
        def term(rows: _Rows) -> Array:
            return rows.expected_loss(*rows.projection.marginals(q), self._hypers)

        return self._total(term) + projection.prior_divergence(q)

    def natural_gradient(self, q: Dense) -> tuple[Array, Array, Array]:
        def term(rows: _Rows) -> tuple[Array, Array, Array]:
            loss, slopes, curvatures = projection.expected_derivatives(
                lambda *moments: rows.expected_loss(*moments, self._hypers),
                *rows.projection.marginals(q),
            )
            if self._floor is not None:
                curvatures = jnp.maximum(curvatures, self._floor * rows.weights)
            return loss, *rows.projection.natural_gradient(q, slopes, curvatures)

        prior = projection.prior_divergence(q), *projection.prior_natural_gradient(q)
        return _add(self._total(term), prior)

    def hyper_gradient(self, q: Dense) -> tuple[Array, Any]:
        # By hand, since differentiating through the solve and the factor costs twice as much.
        mean, unwhiten = q.mean[0], self.prior.unwhiten
        assert unwhiten is not None
        excess = q.root[0] @ q.root[0].T - linalg.identity_like(q.root)
        lever = unwhiten @ excess

        def term(rows: _Rows) -> tuple[Array, Any, Array, Array]:
            offset, design = rows.projection.offset, rows.projection.design
            spread = lever @ design
            variance = rows.projection.variance_from(rows.cross, spread)
            loss, (slopes, halves, direct) = jax.value_and_grad(rows.expected_loss, (0, 1, 2))(
                offset + mean @ design, variance, self._hypers
            )
            by_cross = jnp.outer(unwhiten @ mean, slopes) + spread * (2 * halves)
            gradient = _add(direct, rows.pull(RowMoments(slopes, halves, by_cross))[0])
            return loss, gradient, design @ slopes, triangular.weighted_gram(design, 2 * halves)

        loss, gradient, slope, curvature = self._total(term)
        by_mean, by_gram = self._holding.gradient(Stance(mean, excess, slope, curvature))
        (inducing,) = self._pull((unwhiten @ by_mean, unwhiten @ by_gram @ unwhiten.T))
        return loss + projection.prior_divergence(q), _add(gradient, inducing)

    def _moments(self, moments: Callable[..., Any], *inputs: Array) -> tuple[Any, Any]:
        def of(hypers: Any) -> Any:
            model = combine(hypers, self._rest)
            return moments(model.model.prior, val(model.inducing_inputs), *inputs)

        return jax.vjp(of, self._hypers)

    def _project(self, chunk: Any, is_counted: Array | bool) -> _Rows:
        moments, pull = self._moments(row_moments, chunk.X)
        weights = jnp.where(is_counted, self._data.full_size / self._data.n, 0.0)

        @jax.jit  # Each of its uses then shares one trace of the likelihood.
        def expected_loss(mean: Array, variance: Array, hypers: Any) -> Array:
            likelihood = combine(hypers, self._rest).model.likelihood
            columns = mean.reshape(-1, 1), variance.reshape(-1, 1)
            return -(weights * likelihood.expected_log_likelihood(chunk.y, *columns)).sum()

        return _Rows(
            Projection.of(self.prior, moments), moments.cross, weights, pull, expected_loss
        )

    def _total(self, term: Callable[[_Rows], Any]) -> Any:
        if self._rows is not None:
            return term(self._rows)
        return chunks.sum_over_chunks(
            lambda *chunk: term(self._project(*chunk)), self._data, self._chunk_rows
        )


class AnyObjective(BatchLoss):
    """A user's function of the family and the batch, differentiated as it is."""

    def __init__(
        self, family: Family, hypers: Any, rest: Any, data: Any, objective: Callable[..., Array]
    ) -> None:
        self._hypers = hypers
        self.prior = inducing_prior(combine(hypers, rest))

        @jax.jit
        def loss(q: Dense, hypers: Any) -> Array:
            # q is written under the unmoved prior, so the family's own coordinates are held.
            model = family.write(combine(hypers, rest), q, self.prior)
            return jnp.asarray(objective(model, data), float)

        self._loss = loss

    def value(self, q: Dense) -> Array:
        return self._loss(q, self._hypers)

    def natural_gradient(self, q: Dense) -> tuple[Array, Array, Array]:
        loss, gradient = jax.value_and_grad(self._loss)(q, self._hypers)
        slope, (excess,) = pull_back(Product((q,), (1.0,)), (gradient,))
        return loss, slope, excess + linalg.identity_like(excess)

    def hyper_gradient(self, q: Dense) -> tuple[Array, Any]:
        return jax.value_and_grad(self._loss, 1)(q, self._hypers)


def _add(left: Any, right: Any) -> Any:
    return jax.tree.map(jnp.add, left, right)
