"""The groups' Gaussian given the globals: their prior times their sites."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.geometry import linalg, small
from numpyro_natgrad.grouped.layout import Layout
from numpyro_natgrad.grouped.priors import Prior, read_priors, residuals
from numpyro_natgrad.reading.groups import Conditional


def condition(
    layout: Layout,
    model: Callable[[], Any],
    theta: Array,
    mean: Array,
    sites: Sequence[Array],
    rows: Mapping[str, Array],
) -> tuple[Conditional, dict[str, Prior]]:
    """The conditional at θ, whose mean is `mean`, and every latent site's prior.

    `sites` are the loc, precision and tilt of the groups that `rows` selects.
    """
    centre, precision, tilt = sites

    def residual(groups: Array) -> tuple[Array, dict[str, Prior]]:
        points = layout.from_rows(groups)
        priors = read_priors(model, layout.unflatten(theta) | points, rows)
        found = residuals(priors, points)
        kept = {n: r if n in layout.following else jnp.zeros_like(r) for n, r in found.items()}
        return layout.to_rows(kept), priors

    at_centre, linear, priors = jax.linearize(residual, centre, has_aux=True)
    # Groups are independent, so each axis is probed in all of them at once.
    axes = jnp.eye(centre.shape[1], dtype=centre.dtype)
    slopes = jax.vmap(lambda x: linear(jnp.broadcast_to(x, centre.shape)), out_axes=1)(axes)
    root = small.cholesky(precision + small.product(slopes, slopes.mT))
    force = tilt @ jnp.append(theta - mean, 1) - linalg.times(slopes, at_centre)
    inverse = small.invert_lower(root)
    loc = centre + linalg.times(inverse.mT, linalg.times(inverse, force))
    return Conditional(loc, root, (slopes**2).sum(-1)), priors
