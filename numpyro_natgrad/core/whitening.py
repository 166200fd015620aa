"""The loss's curvature in the parameters outside Gaussian sites, where they are few enough."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.control import average_weight
from numpyro_natgrad.core.newton import min_damping
from numpyro_natgrad.geometry import linalg
from numpyro_natgrad.trees import all_finite, blend, choose

MAX_WHITENED = 128
# A Hessian costs one gradient for each parameter. Steps afford this many each, on average,
GRADIENTS_PER_STEP = 8
# and this many Hessians are enough for each e-fold growth of the average.
HESSIANS_PER_E_FOLD = 16
# Finite differences span this share of a parameter's sd, or of 1 + its size if that is less.
SPAN = 0.01


class Whitening(NamedTuple):
    hessian: Array  # at a fixed q, averaged
    root: Array  # root rootᵀ = |hessian|⁻¹
    samples: Array
    wait: Array  # steps until the next sample

    @classmethod
    def start(cls, size: int) -> "Whitening | None":
        if not 0 < size <= MAX_WHITENED:
            return None
        return cls(jnp.zeros((size, size)), jnp.zeros((size, size)), jnp.zeros(()), jnp.zeros(()))

    def gain(self, gradient: Array) -> Array:
        """The nats that a Newton step is predicted to gain."""
        return ((gradient @ self.root) ** 2).sum() / 2

    def after_step(
        self, gradient: Callable[[Array], Array], at: Array, count: Array
    ) -> "Whitening":
        """`gradient` is on common random numbers; the average spans `count` steps."""

        def sampled() -> Whitening:
            spans = SPAN * jnp.minimum(jnp.abs(jnp.diag(self.hessian)) ** -0.5, 1 + jnp.abs(at))
            # Central differences, as a valley's curvature is a small difference of large terms.
            steps = jnp.diag(spans).astype(at.dtype)
            gradients = jax.lax.map(gradient, jnp.concatenate([at + steps, at - steps]))
            plus, minus = jnp.split(gradients, 2)
            latest = linalg.symmetrise((plus - minus) / (2 * spans[:, None]))
            samples = jnp.minimum(self.samples + 1, count)
            hessian = blend(average_weight(samples), self.hessian, latest)
            wait = jnp.maximum(2 * len(at) / GRADIENTS_PER_STEP, count / HESSIANS_PER_E_FOLD)
            new = Whitening(hessian, _inverse_root(hessian), samples, wait - 1)
            return choose(all_finite(new), new, self)

        wait = jnp.minimum(self.wait, jnp.maximum(2 * len(at) / GRADIENTS_PER_STEP, count)) - 1
        waiting = self._replace(samples=jnp.minimum(self.samples, count), wait=wait)
        return jax.lax.cond(self.wait <= 0, sampled, lambda: waiting)


def _inverse_root(hessian: Array) -> Array:
    """Symmetric once units are taken out, so that its columns change smoothly between steps."""
    diagonal = jnp.abs(jnp.diag(hessian))
    units = jnp.where(diagonal > 0, diagonal, 1) ** -0.5
    values, vectors = linalg.eigh(units[:, None] * hessian * units)
    values = jnp.maximum(jnp.abs(values), min_damping(values.dtype))
    return units[:, None] * linalg.compose(values**-0.5, vectors)
