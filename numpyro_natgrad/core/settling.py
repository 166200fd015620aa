"""Average the parameters that Optax moves, and estimate the nats that they have left to gain.

An optimiser's pace says nothing of the distance to go: Adam at a tiny rate looks just as still
far from the optimum as at it. So the curvature along each parameter is measured, from how its
gradient has changed as it moved.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from numpyro_natgrad.core.control import RESTART_DRIFT, average_weight
from numpyro_natgrad.core.trees import blend

# Adam's momentum alone lasts ten steps, so fewer than this show no curvature.
MIN_SETTLING_STEPS = 16


class Settling(NamedTuple):
    """Running averages over the last `count` steps, by coordinate where they are vectors."""

    count: Array
    params: Any
    gradient: Array
    moved: Array  # the parameters less their average; averaging it removes oscillation
    turned: Array  # the same for the gradient
    moved_size: Array
    turned_size: Array
    noise: Array  # the variance of the gradient along `moved`
    gap: Array

    @classmethod
    def start(cls, params: Any) -> "Settling":
        zero, zeros = jnp.zeros(()), jnp.zeros(ravel_pytree(params)[0].shape)
        return cls(zero, params, zeros, zeros, zeros, zeros, zeros, zero, zero)

    @property
    def is_known(self) -> Array:
        return (self.count >= MIN_SETTLING_STEPS) | (self.gradient.size == 0)

    def after_step(self, params: Any, gradient: Any, max_count: Array, small: float) -> "Settling":
        """`gradient` is taken at `params`. Progress of under `small` nats causes no restart."""
        progress = jnp.abs(self.gradient @ self.moved)
        is_drifting = progress**2 * self.count > RESTART_DRIFT * self.noise
        is_stale = (is_drifting & (progress > small)) | ~jnp.isfinite(self.noise)
        count = jnp.minimum(jnp.where(is_stale & self.is_known, 0, self.count) + 1, max_count)
        weight = average_weight(count)

        flat = ravel_pytree(gradient)[0]
        average, mean = blend(weight, (self.params, self.gradient), (params, flat))
        offsets = ravel_pytree(params)[0] - ravel_pytree(average)[0], flat - mean
        moved, turned = blend(weight, (self.moved, self.turned), offsets)
        moved_size, turned_size, noise = blend(
            weight,
            (self.moved_size, self.turned_size, self.noise),
            (jnp.abs(moved), jnp.abs(turned), (offsets[1] @ moved) ** 2),
        )
        # A parameter that does not move is frozen, and has nothing to gain.
        gaps = jnp.where((moved_size == 0) | (mean == 0), 0, mean**2 * moved_size / turned_size / 2)
        # An oscillating gradient passes through zero, so the estimate may only fall gradually.
        gap = jnp.maximum(gaps.sum(), jnp.nan_to_num(self.gap, posinf=0) * (1 - weight) ** 4)
        return Settling(count, average, mean, moved, turned, moved_size, turned_size, noise, gap)
