"""Choose how to solve for the mean's Newton direction, and keep what that solver remembers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core import newton
from numpyro_natgrad.core.control import Control, average_weight
from numpyro_natgrad.core.cubature import MAX_FRAME_DIM
from numpyro_natgrad.core.estimators import Estimate
from numpyro_natgrad.core.trees import blend
from numpyro_natgrad.geometry.product import Product

# Damping falls by this factor after each step that is taken in full.
DAMPING_DECAY = 10.0


class Preconditioner(NamedTuple):
    hessian: Array | None  # averaged like the iterates, where it is small enough to keep
    damping: Array
    is_thorough: Array  # whether the next iterative solve goes on to the end

    @classmethod
    def start(cls, q: Product) -> "Preconditioner":
        is_kept = 0 < q.dim <= MAX_FRAME_DIM and not q.is_one_dense
        hessian = jnp.zeros((q.dim, q.dim)) if is_kept else None
        return cls(hessian, jnp.full((), newton.min_damping(float), float), jnp.array(False))

    def solve_global(
        self, q: Product, flags: Sequence[bool], estimate: Estimate, control: Control, noisy: Array
    ) -> tuple[newton.Solution, "Preconditioner"]:
        """The direction for the flagged blocks, which are in every batch."""
        part, slope = q.select(flags), estimate.slope[q.coordinates(flags)]
        if part.is_one_dense or not part.blocks:
            return newton.Solution(slope, jnp.array(True), jnp.array(False)), self
        if self.hessian is not None:
            left, right = _hessian_factors(q, flags, estimate)
            latest = part.push(left).T @ part.push(right)
            weight = average_weight(jnp.where(control.count < 2, 1, control.count))
            hessian = blend(weight, self.hessian, latest)
            is_masked = jnp.broadcast_to(part.spread(part.weights) == 0, (part.dim,))
            local = part.pull(part.pull(hessian).T).T + jnp.diag(is_masked)
            return newton.solve_directly(local, slope, self.damping), self._replace(hessian=hessian)
        # One minibatch's Hessian is too soft and shares its gradient's noise, which would bias
        # the fit. So it counts only as much as it does in a dense Gaussian's new precision.
        trust = jnp.where(noisy, control.step_size, 1)
        solution = _solve_iteratively(
            q, flags, estimate, trust, self.damping + (1 - trust), self.is_thorough
        )
        is_undamped = self.damping <= newton.min_damping(slope.dtype)
        return solution._replace(is_complete=solution.is_complete & is_undamped), self

    def solve_local(self, q: Product, flags: Sequence[bool], estimate: Estimate) -> Array:
        """The direction for the flagged blocks' rows in this batch."""
        if estimate.hessian_factors is None:
            return _solve_iteratively(q, flags, estimate, 1, self.damping, jnp.array(False))[0]
        left, right = _hessian_factors(q, flags, estimate)
        slope = estimate.slope[q.coordinates(flags)]
        return newton.solve_directly(left.T @ right, slope, self.damping).direction

    def after_step(
        self, slope: Array, direction: Array, share: Array, is_thorough: Array
    ) -> "Preconditioner":
        """A step that had to be shortened damps the next one by as much."""
        curvature = (slope @ direction) / (direction @ direction)
        raised = jnp.minimum(jnp.fmax(self.damping, curvature) / share, 1)
        lowered = jnp.maximum(self.damping / DAMPING_DECAY, newton.min_damping(slope.dtype))
        return Preconditioner(self.hessian, jnp.where(share < 1, raised, lowered), is_thorough)


def _restricted(q: Product, flags: Sequence[bool], estimate: Estimate) -> Callable[[Array], Array]:
    where = q.coordinates(flags)
    return lambda vector: estimate.hessian_times(jnp.zeros(q.dim).at[where].set(vector))[where]


def _hessian_factors(q: Product, flags: Sequence[bool], estimate: Estimate) -> tuple[Array, Array]:
    if estimate.hessian_factors is None:
        axes = jnp.eye(q.select(flags).dim)
        return jax.vmap(_restricted(q, flags, estimate))(axes), axes
    left, right = estimate.hessian_factors
    return left[:, q.coordinates(flags)], right[:, q.coordinates(flags)]


def _solve_iteratively(
    q: Product,
    flags: Sequence[bool],
    estimate: Estimate,
    trust: Array | float,
    damping: Array,
    is_thorough: Array,
) -> newton.Solution:
    # Per unit of weight the Hessian is not symmetric; scaling by the weights' roots makes it so.
    part, times = q.select(flags), _restricted(q, flags, estimate)
    weight = part.spread(part.weights)
    root = jnp.sqrt(jnp.where(weight > 0, weight, 1))
    solution = newton.solve_iteratively(
        lambda vector: trust * root * times(vector / root),
        root * estimate.slope[q.coordinates(flags)],
        damping,
        is_thorough,
    )
    return solution._replace(direction=solution.direction / root)
