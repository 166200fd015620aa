"""Read q from GPJax's variational families, and write it back."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from gpjax import objectives, variational_families
from gpjax.natural_gradients import partition_variational, variational_coordinates
from gpjax.parameters import LowerTriangular, Real, val
from jax import Array
from jax.core import Tracer
from paramax import NonTrainable

from numpyro_natgrad.geometry import Dense
from numpyro_natgrad.gp.holding import (
    Holding,
    HoldsSites,
    HoldsValues,
    HoldsWhitened,
    from_sites,
    to_sites,
)
from numpyro_natgrad.gp.projection import Inducing
from numpyro_natgrad.gp.stable_dual import StableDualVariationalGaussian
from numpyro_natgrad.gp.triangular import solve

# GPJax's dual formulas are kept while the whitened precision's rounding error is under this.
MAX_SITE_ROUNDING = 1e-9


class Family:
    """The adapter for one kind of family."""

    kind: type
    holding: Holding
    automatic_holding: Holding
    elbos: tuple[Callable[[Any, Any], Array], ...] = (objectives.elbo,)
    floors_curvature = False

    def read(self, model: Any, prior: Inducing) -> Dense:
        raise NotImplementedError

    def coordinates(self, q: Dense, prior: Inducing) -> tuple[Any, Any]:
        raise NotImplementedError

    def write(self, model: Any, q: Dense, prior: Inducing) -> Any:
        """`model` with q in it, where q is over the whitened values of `prior`."""
        where = variational_coordinates(model)
        new = jax.tree.map(
            lambda x, old: x.astype(old.dtype), self.coordinates(q, prior), where(model)
        )
        return eqx.tree_at(where, model, new)

    def is_standard(self, model: Any) -> bool:
        """Whether the model's ELBO is the usual one; a subclass may have changed it."""
        return type(model) in (self.kind, StableDualVariationalGaussian)

    def usable(self, model: Any) -> Any:
        """The fitted model, in a form that can predict."""
        return model


class Whitened(Family):
    kind = variational_families.WhitenedVariationalGaussian
    holding = automatic_holding = HoldsWhitened()

    def read(self, model: Any, prior: Inducing) -> Dense:
        mean, root = _values(model)
        return Dense(mean.T, root[None])

    def coordinates(self, q: Dense, prior: Inducing) -> tuple[Any, Any]:
        return Real(q.mean.T), LowerTriangular(q.root[0])


class Plain(Family):
    kind = variational_families.VariationalGaussian
    holding = HoldsValues()
    # Holding q(u) while the step size falls would hold the kernel and the inducing inputs too.
    automatic_holding = HoldsWhitened()

    def read(self, model: Any, prior: Inducing) -> Dense:
        mean, root = _values(model)
        return Dense(
            solve(prior.root, mean[:, 0] - prior.mean)[None], solve(prior.root, root)[None]
        )

    def coordinates(self, q: Dense, prior: Inducing) -> tuple[Any, Any]:
        mean = prior.mean + prior.root @ q.mean[0]
        return Real(mean[:, None]), LowerTriangular(prior.root @ q.root[0])


class Dual(Family):
    kind = variational_families.DualVariationalGaussian
    holding = automatic_holding = HoldsSites()
    elbos = objectives.dual_elbo, objectives.elbo
    floors_curvature = True

    def read(self, model: Any, prior: Inducing) -> Dense:
        vector, matrix = _values(model)
        return from_sites(vector[:, 0], matrix, prior)

    def coordinates(self, q: Dense, prior: Inducing) -> tuple[Any, Any]:
        vector, matrix = to_sites(q, prior)
        return Real(vector[:, None]), Real(matrix)

    def usable(self, model: Any) -> Any:
        rounding = _site_rounding(model)
        if type(model) is not self.kind or isinstance(rounding, Tracer):
            return model
        return StableDualVariationalGaussian.of(model) if rounding > MAX_SITE_ROUNDING else model


# The whitened family is a subclass of the plain one, so it comes first.
FAMILIES = Whitened(), Plain(), Dual()


def family_of(model: Any) -> Family:
    for family in FAMILIES:
        if isinstance(model, family.kind):
            return family
    names = ", ".join(family.kind.__name__ for family in FAMILIES)
    raise TypeError(f"model must be one of GPJax's {names}; got {type(model).__name__}.")


def is_frozen(node: Any) -> bool:
    return isinstance(node, NonTrainable)


def split(model: Any) -> tuple[Any, Any]:
    """The tree that GPJax gives to Optax, or None if all of it is frozen; and the rest."""
    variational, hypers = partition_variational(model)
    hypers, rest = eqx.partition(hypers, eqx.is_inexact_array)
    if all(map(is_frozen, jax.tree.leaves(hypers, is_frozen))):
        return None, model
    return hypers, eqx.combine(variational, rest)


def combine(hypers: Any, rest: Any) -> Any:
    return rest if hypers is None else eqx.combine(hypers, rest)


def inducing_prior(model: Any) -> Inducing:
    return Inducing.of(model.model.prior, val(model.inducing_inputs))


@eqx.filter_jit
def _site_rounding(model: Any) -> Array:
    root, matrix = inducing_prior(model).root, val(model.dual_matrix)
    size = jnp.maximum(
        (root * (matrix @ root)).sum(), jnp.abs(val(model.dual_vector).T @ root).max()
    )
    return jnp.finfo(matrix.dtype).eps * size


def _values(model: Any) -> list[Array]:
    return [val(node).astype(float) for node in variational_coordinates(model)(model)]
