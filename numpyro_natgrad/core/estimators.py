"""Estimate a loss and its natural gradient, in the current Gaussian's own coordinates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.batching import footprint, map_in_chunks
from numpyro_natgrad.core.cubature import Probes
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.trees import all_finite, choose

# The line search compares losses on common random numbers, so a few directions are enough.
SEARCH_DIRECTIONS = 4
# Products with the mean's Hessian only precondition a step, so they need fewer still.
HESSIAN_DIRECTIONS = 1
# So many directions of the largest curvature are taken out of the sampling.
STIFF_DIRECTIONS = 4
# Along so many directions, those products are checked against the cubature.
CHECKED_DIRECTIONS = 1
# Sampled gradients take over once the ELBO's slope is under this many sds a coordinate.
NEAR_SLOPE = 3.0


class Estimate(NamedTuple):
    """All is per unit of row weight. Flat vectors are in local coordinates."""

    loss: Array  # comparable with the estimator's `quick_loss`
    slope: Array  # g
    curvatures: tuple[Any, ...]  # H = G + I, by block
    is_finite_at_mean: Array
    # The mean's Hessian in full: as factors (left, right) with leftᵀright equal to it, where
    # the directions made whole frames, and as a product with a vector.
    hessian_factors: tuple[Array, Array] | None
    hessian_times: Callable[[Array], Array]
    # The share of the curvature that such products miss, as it lies in kinks like that of |z|.
    unseen_curvature: Array | float = 0.0
    loss_at_mean: Array | float = -jnp.inf  # with every draw at the mean, where that is known
    reach: Array | None = None  # how far each mean may move in one step, in its own units
    blocks: tuple[Any, ...] | None = None  # q's, if they have new local coordinates

    @property
    def is_finite(self) -> Array:
        return all_finite((self.loss, self.slope, self.curvatures))


class Estimator(Protocol):
    """A loss of a Gaussian q and of other parameters, on random numbers that stay the same."""

    def estimate(self, q: Product, others: Any) -> Estimate: ...

    def loss(self, q: Product, others: Any) -> Array: ...

    def quick_loss(self, q: Product, others: Any) -> Array: ...


def differentiate(fn: Callable[[Any], Array], forward: bool) -> Callable[[Any], tuple[Array, Any]]:
    """`jax.value_and_grad`, in either mode."""
    if not forward:
        return jax.value_and_grad(fn)
    return lambda x: jax.jacfwd(lambda y: (fn(y),) * 2, has_aux=True)(x)[::-1]


def per_unit_weight(q: Product) -> Array | float:
    """The factor that takes a row's weight out of its gradient; 0 for a masked row."""
    weight = q.spread(q.weights)
    return 1 / weight if isinstance(weight, float) else jnp.where(weight > 0, 1 / weight, 0)


def pull_back(q: Product, gradient: tuple[Any, ...]) -> tuple[Array, tuple[Any, ...]]:
    """The slope and curvatures of a loss whose gradient by q's fields is given."""
    shares = q.split(jnp.broadcast_to(per_unit_weight(q), (q.dim,)))
    slope = q.pull(q.join([part.mean for part in gradient])) * per_unit_weight(q)
    curvatures, blocks = [], cast(Any, q.blocks)  # never a grouped guide's
    for block, part, share in zip(blocks, gradient, shares, strict=True):
        row_share = share.reshape(len(share), -1)[:, 0]
        part = jax.tree.map(lambda x, share=row_share: (x.T * share).T, part)
        curvatures.append(block.curvature_from(part))
    return slope, tuple(curvatures)


@dataclass(frozen=True)
class Cubature:
    """The loss E[energy(z)] − entropy, from first derivatives at the cubature's points.

    `energy(z, (blocks, others))` takes a flat draw. It may also read the blocks themselves.
    """

    energy: Callable[[Array, tuple[Any, Any]], Array]
    probes: Probes
    forward: bool = False
    has_masked: bool = False  # whether a mask may hide some coordinates from the energy altogether

    def estimate(self, q: Product, others: Any) -> Estimate:
        share = per_unit_weight(q)
        points = self._points(q, self.probes)
        values, gradients = self._gradients(points, q, others)
        slope = q.pull(self.probes.mean(gradients)) * share
        odd, offsets = q.pull(self.probes.odd_part(gradients)) * share, self.probes.offsets
        if self.has_masked:
            # Entropy alone would widen such a coordinate for ever. This curvature leaves it be.
            odd = jnp.where(gradients.any(0), odd, 2 * self.probes.weights[:, None] * offsets)

        few = self.probes.first(HESSIAN_DIRECTIONS)
        bases = few_of(points, self.probes, few)[1:]
        base_gradient = few_of(gradients, self.probes, few)[1:].mean(0)

        def hessian_times(vector: Array) -> Array:
            # A finite difference, since many models have no second derivative.
            length = jnp.finfo(vector.dtype).eps ** (1 / 8) / jnp.linalg.norm(vector)
            shift = q.colour(length * vector)
            moved = q.with_mean(q.mean() + shift)
            change = self._gradients(bases + shift, moved, others)[1].mean(0) - base_gradient
            return q.pull(change) * share / length

        curvatures, unseen = self._curvatures(q, odd, hessian_times)
        reads_blocks = footprint(
            lambda blocks, z: self.energy(z, (blocks, others)), q.blocks, points[0]
        )[1]
        if reads_blocks:
            direct = differentiate(
                lambda blocks: self.expectation(self.probes, q, (blocks, others)), self.forward
            )(q.blocks)[1]
            slope, curvatures = jax.tree.map(jnp.add, (slope, curvatures), pull_back(q, direct))

        quick = self.probes.first(SEARCH_DIRECTIONS)
        return Estimate(
            loss=quick.mean(few_of(values, self.probes, quick)) - q.entropy(),
            slope=slope,
            curvatures=curvatures,
            is_finite_at_mean=all_finite((values[0], gradients[0])),
            hessian_factors=(odd, offsets) if self.probes.is_whole else None,
            hessian_times=hessian_times,
            unseen_curvature=unseen,
            loss_at_mean=values[0] - q.entropy(),
        )

    def loss(self, q: Product, others: Any) -> Array:
        return self.expectation(self.probes, q, (q.blocks, others)) - q.entropy()

    def quick_loss(self, q: Product, others: Any) -> Array:
        quick = self.probes.first(SEARCH_DIRECTIONS)
        return self.expectation(quick, q, (q.blocks, others)) - q.entropy()

    def _curvatures(
        self, q: Product, odd: Array, hessian_times: Callable[[Array], Array]
    ) -> tuple[tuple[Any, ...], Array | float]:
        """H by block, and the share of it that `hessian_times` does not see."""
        offsets, offset, weights = self.probes.offsets, 0.0, 2 * self.probes.weights[:, None]
        unseen: Array | float = 0.0
        if not (self.probes.is_whole or q.is_one_dense):
            axes, images, products = _probe_hessian(hessian_times, offsets[-CHECKED_DIRECTIONS:])
            seen = (products * offsets[-CHECKED_DIRECTIONS:]).sum()
            spanned = (odd / weights * offsets)[-CHECKED_DIRECTIONS:].sum()
            unseen = jnp.clip(jnp.nan_to_num(1 - seen / spanned), -1, 1)
            # Raw, collinear data give G a few huge eigenvalues, whose noise would swamp its
            # diagonal. Integrate those directions exactly, and sample only the rest.
            odd = jnp.concatenate([odd - weights * (offsets + offsets @ axes.T @ images), images])
            offsets, offset = jnp.concatenate([offsets, axes]), 1.0
        elif not self.probes.is_whole:
            odd, offset = odd - weights * offsets, 1.0
        # With the entropy's share subtracted, the noise vanishes with G. Whole frames integrate
        # that share exactly, and there subtracting it would only cost digits.
        parts = zip(q.blocks, q.split(odd), q.split(offsets), strict=True)
        return tuple(block.curvature(left, right, offset) for block, left, right in parts), unseen

    def _points(self, q: Product, probes: Probes) -> Array:
        spread = q.colour(probes.offsets)
        return q.mean() + jnp.concatenate([jnp.zeros_like(spread[:1]), spread, -spread])

    def _gradients(self, points: Array, q: Product, others: Any) -> tuple[Array, Array]:
        context = q.blocks, others
        gradient = differentiate(lambda z: self.energy(z, context), self.forward)
        return map_in_chunks(gradient, points, footprint(self.energy, points[0], context)[0])

    def expectation(self, probes: Probes, q: Product, context: tuple[Any, Any]) -> Array:
        points = self._points(q, probes)
        elements = footprint(self.energy, points[0], context)[0]
        return probes.mean(map_in_chunks(lambda z: self.energy(z, context), points, elements))


@dataclass(frozen=True)
class Sampled:
    """A loss that is no expectation over single draws, such as an importance-weighted bound.

    Its gradient comes from independent samples, whose noise grows with the distance to the
    optimum. So the ELBO's cubature leads the way there, and preconditions the mean throughout.
    """

    sample: Callable[[Array, tuple[Any, Any]], Array]  # (key, (blocks, others)) -> loss
    keys: Array
    elbo: Cubature

    def estimate(self, q: Product, others: Any) -> Estimate:
        leading = self.elbo.estimate(q, others)
        loss, gradient = differentiate(
            lambda blocks: self.loss(q._replace(blocks=blocks), others), self.elbo.forward
        )(q.blocks)
        slope, excesses = pull_back(q, gradient)
        nothing = q.split(jnp.zeros((1, q.dim)))
        units = tuple(b.curvature(z, z, 1.0) for b, z in zip(q.blocks, nothing, strict=True))
        is_near = leading.slope @ leading.slope < NEAR_SLOPE**2 * q.dim
        slope, curvatures = choose(
            is_near,
            (slope, jax.tree.map(jnp.add, excesses, units)),
            (leading.slope, leading.curvatures),
        )
        return leading._replace(loss=loss, slope=slope, curvatures=curvatures)

    def loss(self, q: Product, others: Any) -> Array:
        context = q.blocks, others
        elements = footprint(self.sample, self.keys[0], context)[0]
        indices = jnp.arange(len(self.keys))
        return map_in_chunks(lambda i: self.sample(self.keys[i], context), indices, elements).mean()

    quick_loss = loss


def _probe_hessian(times: Callable[[Array], Array], rows: Array) -> tuple[Array, Array, Array]:
    """Orthonormal axes near G's leading eigenvectors, G times each, and H times each of `rows`."""

    def power_step(_: Array, found: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        axes = jnp.linalg.qr(found[1].T)[0].T
        products = jax.vmap(times)(jnp.concatenate([axes, rows]))
        products = jnp.nan_to_num(products, posinf=0, neginf=0)
        return axes, products[: len(axes)] - axes, products[len(axes) :]

    start = jax.random.normal(jax.random.key(0), (STIFF_DIRECTIONS, rows.shape[1]))
    return jax.lax.fori_loop(0, 2, power_step, (start, start, rows))


def few_of(values: Array, probes: Probes, few: Probes) -> Array:
    """Of values at all the points of `probes`, those at the points of its first directions."""
    count, kept = len(probes.weights), len(few.weights)
    return jnp.concatenate([values[: 1 + kept], values[1 + count : 1 + count + kept]])
