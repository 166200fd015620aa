"""A grouped guide's marginal quantiles. A group's marginal is a mixture over the globals."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from numpyro_natgrad.grouped.conditioning import condition
from numpyro_natgrad.grouped.layout import Layout
from numpyro_natgrad.grouped.priors import read_priors

# The mixture has this many draws of the globals, or fewer where they would make more than so
# many numbers. With that many groups the globals hardly vary.
MOST_MIXED, LEAST_MIXED = 2048, 64
MIXED_ELEMENTS = 2**22
# Each halves the bracket, which starts at the spread of the components' own quantiles.
BISECTIONS = 20


def marginal_quantiles(
    layout: Layout, model: Callable[[], Any], levels: Array, mean: Array, root: Array, *sites: Array
) -> dict[str, Array]:
    """Each latent site's values at the quantiles of its unconstrained coordinates."""
    rows = {layout.plate: jnp.arange(layout.size)} if layout.plate else {}

    def component(theta: Array) -> tuple[Array, Array]:
        fn = condition(layout, model, theta, mean, sites, rows)[0]
        return fn.loc, jnp.linalg.norm(fn.root, axis=-1)

    if sites:
        count = np.clip(MIXED_ELEMENTS // sites[0].size, LEAST_MIXED, MOST_MIXED)
        noise = np.random.default_rng(0).standard_normal((count // 2, mean.size))
        noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(0))
        components = jax.lax.map(component, mean + noise @ root.T)

    def at(level: Array) -> dict[str, Array]:
        points = layout.unflatten(mean + jnp.linalg.norm(root, axis=-1) * ndtri(level))
        if sites:
            points |= layout.from_rows(_mixture_quantile(level, *components))
        priors = read_priors(model, points, rows)
        return {name: priors[name].bijection(point) for name, point in points.items()}

    return jax.lax.map(at, levels)


def _mixture_quantile(level: Array, means: Array, sds: Array) -> Array:
    """The quantile of equal mixtures, whose components lie along the first axis."""

    def bisect(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        is_low = ndtr((middle - means) / sds).mean(0) < level
        return jnp.where(is_low, middle, bracket[0]), jnp.where(is_low, bracket[1], middle)

    own = means + sds * ndtri(level)
    low, high = jax.lax.fori_loop(0, BISECTIONS, bisect, (own.min(0), own.max(0)))
    return (low + high) / 2
