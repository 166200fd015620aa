"""Groups whose Gaussian, given the globals θ, is their prior times a site of their own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.geometry import linalg, small
from numpyro_natgrad.trees import blend


class Curvature(NamedTuple):
    """The last two are affine maps of θ, which act on (θ, 1) and vanish at its mean."""

    inner: Array  # (rows, n, n): H within each group
    cross: Array  # (rows, n, globals): H between a group and θ
    slope_change: Array  # (rows, n, globals + 1): the same, as the change of the group's slope
    mean_change: Array  # (rows, n, globals + 1): how the group's mean now moves with θ


class Sites(NamedTuple):
    """log t(u) = −½ (u − mean)ᵀ precision (u − mean) + (u − mean)ᵀ tilt (θ, 1), one a row.

    The Gaussian itself takes the prior, which only the model knows. So an estimator centres the
    block before each step: N(mean, root rootᵀ) is then the typical conditional, and defines the
    local coordinates. Centring leaves the sites as they are.
    """

    mean: Array  # (rows, n)
    root: Array  # (rows, n, n), lower triangular
    precision: Array  # (rows, n, n), positive definite, so that any prior gives a Gaussian
    tilt: Array  # (rows, n, globals + 1)

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    def centred(self, mean: Array, root: Array) -> "Sites":
        tilt = self.tilt.at[..., -1].add(linalg.times(self.precision, self.mean - mean))
        return Sites(mean, root, self.precision, tilt)

    def measured_from(self, origin: Array) -> "Sites":
        """The same sites, with a tilt that acts on (θ − origin, 1)."""
        return self._replace(tilt=self.tilt.at[..., -1].add(self.tilt[..., :-1] @ origin))

    def colour(self, noise: Array) -> Array:
        return linalg.times(self.root, noise)

    def pull(self, gradient: Array) -> Array:
        return linalg.times(self.root.mT, gradient)

    def push(self, slope: Array) -> Array:
        return linalg.times(small.invert_lower(self.root).mT, slope)

    def log_det(self) -> Array:
        return jnp.log(self.conditional_sd()).sum(-1)

    def sd(self) -> Array:
        return jnp.linalg.norm(self.root, axis=-1)

    def conditional_sd(self) -> Array:
        return jnp.diagonal(self.root, axis1=-2, axis2=-1)

    def curvature(self, left: Array, right: Array, offset: Array | float) -> Curvature:
        inner = linalg.symmetrise(jnp.einsum("kri,krj->rij", left, right))
        nothing = jnp.zeros_like(self.tilt)
        inner += offset * linalg.identity_like(inner)
        return Curvature(inner, nothing[..., :-1], nothing, nothing)

    def excess(self, curvature: Curvature, size: Array | float = 1.0) -> tuple[Array, Array]:
        """As much of G as a step of this size can take, whose mean is 0 at the optimum."""
        change = self._allowed(size * (curvature.inner - linalg.identity_like(curvature.inner)))[0]
        return change / size, 2**0.5 * curvature.cross

    def step(self, slope: Array, curvature: Curvature, mover: linalg.Mover, size: Array) -> "Sites":
        """The dual step: the sites take all the change in the Gaussian's natural parameters."""
        slopes = jnp.concatenate([curvature.slope_change, slope[..., None]], -1)
        move = jax.vmap(mover, (-1, None), linalg.Move(-1, None))(slopes, curvature.inner)  # type: ignore[arg-type]
        identity, whitener = linalg.identity_like(self.root), small.invert_lower(self.root)
        narrowing = small.invert_lower(move.root)
        change, precision = self._allowed(small.product(narrowing.mT, narrowing) - identity)

        # The Gaussian's mean moves as the rule says, whatever became of its precision.
        moved = move.mean[..., :-1].at[..., -1].add(move.mean[..., -1])
        held = small.product(whitener, curvature.mean_change)
        tilt = self.tilt + small.product(whitener.mT, moved + small.product(change, moved + held))
        stepped = Sites(self.mean, self.root, small.sandwich(whitener.mT, precision), tilt)
        mean = self.mean + self.colour(move.mean[..., -1])
        return stepped.centred(mean, small.product(self.root, move.root))

    def distance(self, other: "Sites") -> Array:
        return (small.sandwich(other.root.mT, other.precision - self.precision) ** 2).sum() / 4

    def averaged(self, other: "Sites", weight: Array) -> "Sites":
        # About one mean, this is the average of the natural parameters.
        mean = blend(weight, self.mean, other.mean)
        return blend(weight, self.centred(mean, self.root), other.centred(mean, other.root))

    def scaled(self, factor: Array) -> "Sites":
        whitener = small.invert_lower(self.root)
        precision = self.precision + (factor**-2 - 1) * small.product(whitener.mT, whitener)
        return Sites(self.mean, factor * self.root, precision, self.tilt)

    def _allowed(self, change: Array) -> tuple[Array, Array]:
        """The nearest change that keeps the site's precision positive, and that precision.

        Both are in local coordinates.
        """
        before = small.sandwich(self.root.mT, self.precision)
        values, vectors = linalg.eigh(before + change)
        change -= small.product(vectors * jnp.minimum(values, 0)[..., None, :], vectors.mT)
        return change, before + change
