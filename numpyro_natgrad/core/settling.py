"""Average the parameters that Optax moves, and estimate the nats that they have left to gain.

An optimiser's pace says nothing of the distance to go: Adam at a tiny rate looks just as still
far from the optimum as at it. That takes the curvature, which is measured in two ways. The Hessian
at a fixed q sees valleys between parameters. The change of a parameter's gradient along its own
path sees how far q gives way to it, and whether it has moved enough for its noise to tell.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from numpyro_natgrad.core.control import RESTART_DRIFT, RESTART_JUMP, average_weight
from numpyro_natgrad.core.whitening import Whitening
from numpyro_natgrad.trees import blend

# Adam's momentum alone lasts ten steps, so fewer than this show no curvature.
MIN_SETTLING_STEPS = 16
# Curvature along a path counts only beyond this many standard errors,
STANDARD_ERRORS = 2.0
# but is taken to be at least this share of one, and this share of that at a fixed q.
UNMEASURED = 0.05
SOFTEST_PATH = 1e-8


class Settling(NamedTuple):
    """Running moments of the parameters and their gradient over the last `count` steps."""

    count: Array  # type: ignore[assignment]
    noise_share: Array  # the sum of the squared weights
    params: Any
    gradient: Array
    path_variance: Array
    covariance: Array
    gradient_variance: Array
    gap: Array
    is_outrun: Array  # whether the parameters are now far closer than their average

    @classmethod
    def start(cls, params: Any) -> "Settling":
        zero, zeros = jnp.zeros(()), jnp.zeros(ravel_pytree(params)[0].shape)
        return cls(zero, zero, params, zeros, zeros, zeros, zeros, zero, jnp.array(False))

    @property
    def is_known(self) -> Array:
        return (self.count >= MIN_SETTLING_STEPS) | (self.gradient.size == 0)

    def next_count(self, max_count: Array, small: float) -> Array:
        """One more, or 1 if the parameters are plainly still gaining more than `small` nats."""
        progress = jnp.abs(self.gradient) @ jnp.sqrt(self.path_variance)
        noise = jnp.sqrt(self._residual() * self.noise_share) @ jnp.sqrt(self.path_variance)
        is_stale = ~(progress**2 <= RESTART_DRIFT * noise**2) & ~(progress < small)
        is_stale |= self.is_outrun & ~(self.gap < small)
        return jnp.minimum(jnp.where(is_stale & self.is_known, 0, self.count) + 1, max_count)

    def after_step(
        self, params: Any, gradient: Any, count: Array, whitening: Whitening | None, has_q: bool
    ) -> "Settling":
        """`gradient` is taken at `params`, and is zero for those that are frozen."""
        weight, flat = average_weight(count), ravel_pytree(gradient)[0]
        moved = ravel_pytree(params)[0] - ravel_pytree(self.params)[0]
        turned = flat - self.gradient
        old = self.path_variance, self.covariance, self.gradient_variance
        moments = [
            jnp.where(weight == 1, 0, (1 - weight) * (moment + weight * product))
            for moment, product in zip(old, (moved**2, moved * turned, turned**2), strict=True)
        ]
        average, mean = blend(weight, (self.params, self.gradient), (params, flat))
        share = (1 - weight) ** 2 * self.noise_share + weight**2
        is_outrun = jnp.array(False)
        if whitening is not None:
            is_outrun = RESTART_JUMP * whitening.gain(flat) < whitening.gain(mean)
        path, covariance, variance = moments
        new = Settling(count, share, average, mean, path, covariance, variance, self.gap, is_outrun)
        gap = jnp.nan_to_num(new._gap(whitening, has_q), nan=jnp.inf, posinf=jnp.inf)
        return new._replace(gap=gap)

    def _residual(self) -> Array:
        """The gradient's variance that its own parameter's path does not explain."""
        explained = jnp.where(self.path_variance > 0, self.covariance**2 / self.path_variance, 0)
        return jnp.maximum(self.gradient_variance - explained, 0)

    def _gap(self, whitening: Whitening | None, has_q: bool) -> Array:
        noise = self._residual() * self.noise_share
        error = jnp.sqrt(noise * self.path_variance)
        measured = jnp.maximum(self.covariance - STANDARD_ERRORS * error, UNMEASURED * error)
        floor = 0 if whitening is None else SOFTEST_PATH * jnp.abs(jnp.diag(whitening.hessian))
        curvature = jnp.maximum(measured / self.path_variance, floor)
        gaps = (self.gradient**2 + noise) / curvature / 2
        # Of a parameter that an optimiser has stopped moving, only the Hessian can tell.
        if_still = jnp.where((self.gradient != 0) & (whitening is None), jnp.inf, 0)
        moves = (self.path_variance > 0) & (self.gradient_variance > 0)
        along_paths = jnp.where(moves, gaps, if_still).sum()
        if whitening is None:
            return along_paths
        newton = whitening.gain(self.gradient)
        if has_q:
            return jnp.maximum(along_paths, newton)
        # With no q to give way, the Hessian is the whole curvature.
        return (
            newton
            + (jnp.abs(jnp.diag(whitening.hessian)) * self.path_variance).sum() * self.noise_share
        )
