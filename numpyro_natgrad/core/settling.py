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

from numpyro_natgrad.core.control import RESTART_DRIFT, average_weight
from numpyro_natgrad.core.trees import blend
from numpyro_natgrad.core.whitening import Whitening

# Adam's momentum alone lasts ten steps, so fewer than this show no curvature.
MIN_SETTLING_STEPS = 16
# Curvature along a path counts only beyond this many standard errors,
STANDARD_ERRORS = 2.0
# but is taken to be at least this share of that at a fixed q.
SOFTEST_PATH = 1e-8


class Settling(NamedTuple):
    """Running moments of the parameters and their gradient over the last `count` steps."""

    count: Array
    noise_share: Array  # the sum of the squared weights
    params: Any
    gradient: Array
    path_variance: Array
    covariance: Array
    gradient_variance: Array
    gap: Array

    @classmethod
    def start(cls, params: Any) -> "Settling":
        zero, zeros = jnp.zeros(()), jnp.zeros(ravel_pytree(params)[0].shape)
        return cls(zero, zero, params, zeros, zeros, zeros, zeros, zero)

    @property
    def is_known(self) -> Array:
        return (self.count >= MIN_SETTLING_STEPS) | (self.gradient.size == 0)

    def next_count(self, max_count: Array, small: float) -> Array:
        """One more, or 1 if the parameters are plainly still gaining more than `small` nats."""
        progress = jnp.abs(self.gradient) @ jnp.sqrt(self.path_variance)
        noise = jnp.sqrt(self._residual() * self.noise_share) @ jnp.sqrt(self.path_variance)
        is_stale = ~(progress**2 <= RESTART_DRIFT * noise**2) & ~(progress < small)
        return jnp.minimum(jnp.where(is_stale & self.is_known, 0, self.count) + 1, max_count)

    def after_step(
        self, params: Any, gradient: Any, count: Array, whitening: Whitening | None
    ) -> "Settling":
        """`gradient` is taken at `params`."""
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
        new = Settling(count, share, average, mean, moments[0], moments[1], moments[2], self.gap)
        return new._replace(gap=jnp.nan_to_num(new._gap(whitening), nan=jnp.inf, posinf=jnp.inf))

    def _residual(self) -> Array:
        """The gradient's variance that its own parameter's path does not explain."""
        explained = jnp.where(self.path_variance > 0, self.covariance**2 / self.path_variance, 0)
        return jnp.maximum(self.gradient_variance - explained, 0)

    def _gap(self, whitening: Whitening | None) -> Array:
        # A parameter that does not move is frozen, and has nothing to gain.
        moves = (self.path_variance > 0) & (self.gradient_variance > 0)
        gradient, noise = jnp.where(moves, self.gradient, 0), self._residual() * self.noise_share
        error = STANDARD_ERRORS * jnp.sqrt(noise * self.path_variance)
        floor = 0 if whitening is None else SOFTEST_PATH * jnp.abs(jnp.diag(whitening.hessian))
        curvature = jnp.maximum((self.covariance - error) / self.path_variance, floor)
        along_paths = jnp.where(moves, (gradient**2 + noise) / curvature, 0).sum() / 2
        if whitening is None:
            return along_paths
        return jnp.maximum(along_paths, ((gradient @ whitening.root) ** 2).sum() / 2)
