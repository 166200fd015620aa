"""Quantiles of mixtures of Gaussians."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtr, ndtri

# Each halves the bracket, which starts at the spread of the components' own quantiles.
BISECTIONS = 20


def mixture_quantile(level: Array, means: Array, sds: Array) -> Array:
    """The quantile of equal mixtures, whose components lie along the first axis."""

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_low = ndtr((middle - means) / sds).mean(0) < level
        return jnp.where(is_low, middle, bracket[0]), jnp.where(is_low, bracket[1], middle)

    own = means + sds * ndtri(level)
    low, high = jax.lax.fori_loop(0, BISECTIONS, bisect, (own.min(0), own.max(0)))
    return (low + high) / 2
