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
from numpyro_natgrad.geometry import Sites
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.trees import blend

# Damping falls by this factor after each step that is taken in full; by less after many setbacks.
DAMPING_DECAY = 10.0
# Smooth models, whose finite differences miss nothing, stay under this share of unseen curvature.
UNSEEN_NOISE = 0.05
# Over this share they are mostly spikes, and the plain natural step is the better one.
UNSEEN_LIMIT = 0.3
STALE_STIFFNESS = 10.0


class Preconditioner(NamedTuple):
    hessian: Array | None  # averaged like the iterates, where it is small enough to keep
    damping: Array
    unseen: Array  # the share of the curvature that lies in kinks, averaged
    is_thorough: Array  # whether the next iterative solve goes on to the end

    @classmethod
    def start(cls, q: Product) -> "Preconditioner":
        is_kept = 0 < q.dim <= MAX_FRAME_DIM and not q.is_one_dense
        hessian = jnp.diag(_conditional_sd(q) ** -2) if is_kept else None
        damping = jnp.full((), newton.min_damping(float), float)
        return cls(hessian, damping, jnp.zeros(()), jnp.array(False))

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
            # A minibatch's Hessian may be singular, so it enters as it would a dense precision.
            weight = jnp.where(noisy, jnp.minimum(weight, control.step_size), weight)
            # A Hessian far stiffer than q is left over from the descent.
            stiffness = jnp.abs(jnp.diag(self.hessian) * _conditional_sd(part) ** 2).mean()
            hessian = blend(
                weight, self.hessian / jnp.maximum(stiffness / STALE_STIFFNESS, 1), latest
            )
            is_masked = jnp.broadcast_to(part.spread(part.weights) == 0, (part.dim,))
            local = part.pull(part.pull(hessian).T).T + jnp.diag(is_masked)
            return newton.solve_directly(local, slope, self.damping), self._replace(hessian=hessian)
        # One minibatch's Hessian is too soft and shares its gradient's noise, which would bias
        # the fit. So it counts only as much as it does in a dense Gaussian's new precision.
        trust = jnp.where(noisy, control.step_size, 1)
        unseen = blend(average_weight(control.count + 2), self.unseen, estimate.unseen_curvature)
        trust = jnp.where(unseen > UNSEEN_LIMIT, 0, trust)
        damping = self.damping + (1 - trust) + jnp.where(unseen > UNSEEN_NOISE, unseen, 0)
        solution = _solve_iteratively(q, flags, estimate, trust, damping, self.is_thorough)
        is_undamped = self.damping <= newton.min_damping(slope.dtype)
        is_complete = solution.is_complete & is_undamped
        return solution._replace(is_complete=is_complete), self._replace(unseen=unseen)

    def solve_local(self, q: Product, flags: Sequence[bool], estimate: Estimate) -> Array:
        """The direction for the flagged blocks' rows in this batch."""
        if isinstance(q.blocks[-1], Sites):
            return estimate.slope[q.coordinates(flags)]
        if estimate.hessian_factors is None:
            return _solve_iteratively(q, flags, estimate, 1, self.damping, jnp.array(False))[0]
        left, right = _hessian_factors(q, flags, estimate)
        slope = estimate.slope[q.coordinates(flags)]
        return newton.solve_directly(left.T @ right, slope, self.damping).direction

    def after_step(
        self, slope: Array, direction: Array, share: Array, control: Control, is_thorough: Array
    ) -> "Preconditioner":
        """A step that had to be shortened damps the next one by as much."""
        curvature = (slope @ direction) / (direction @ direction)
        raised = jnp.minimum(jnp.fmax(self.damping, curvature) / share, 1)
        decay = DAMPING_DECAY**control.ceiling
        lowered = jnp.maximum(self.damping / decay, newton.min_damping(slope.dtype))
        return self._replace(damping=jnp.where(share < 1, raised, lowered), is_thorough=is_thorough)


def _conditional_sd(q: Product) -> Array:
    return q.join([block.conditional_sd() for block in q.blocks])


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
