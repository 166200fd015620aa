"""The linear-response covariance of Giordano, Broderick and Jordan (2018).

In its own coordinates the guide's Gaussian is N(0, I). Write a draw as m + (1 + s)ε. The
covariance is the m block of the inverse of the loss's Hessian in (m, s). With H the Hessian of
the energy at a draw, that is the inverse of

    E[H] − E[H diag ε] (I + E[diag ε H diag ε])⁻¹ E[diag ε H].
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_natgrad.posterior.chunks import chunks, gather
from numpyro_natgrad.posterior.fitted import Fitted

# The cost is 4 × PAIRS gradients for each dimension, and a cubic solve.
MAX_DIM = 2000
PAIRS = 16
# In sds. Differences of gradients serve models that have kinks, or no second derivative.
DIFFERENCE = 0.1


class NoResponse(ValueError):
    """There is no linear-response covariance, for the reason given."""


def response_root(fitted: Fitted) -> np.ndarray:
    """The covariance's Cholesky factor, in the Gaussian's own coordinates."""
    precision = response_precision(fitted)
    try:
        # The inverse of an upper factor is a lower one, with no loss of digits to inverting first.
        return np.linalg.inv(np.linalg.cholesky(precision[::-1, ::-1]))[::-1, ::-1].T
    except np.linalg.LinAlgError:
        raise NoResponse(
            "Linear response needs a strict minimum of the loss. This fit is short of one, the "
            "posterior is improper, or the correlations are too strong for float32."
        ) from None


def response_precision(fitted: Fitted) -> np.ndarray:
    dim = fitted.gaussian_shape.dim
    if fitted.program.binding.is_grouped:
        raise NoResponse("AutoHierarchicalNormal leaves no correlation for linear response to add.")
    if not 0 < dim <= MAX_DIM:
        raise NoResponse(
            f"Linear response needs a guide with 1 to {MAX_DIM:,} Gaussian dimensions that take "
            f"natural steps. This one has {dim:,}."
        )
    half = np.random.default_rng(0).standard_normal((PAIRS, dim))
    noise = np.concatenate([half, -half]) / np.sqrt((half**2).mean(0))
    means, cross, scales = np.zeros((3, dim, dim))
    # A draw's Hessian takes 2 × dim gradients. Small ones go together, to fill their chunks.
    for draws in np.array_split(np.arange(len(noise)), min(len(noise), 1 + dim // PAIRS)):
        rows = np.stack(np.meshgrid(draws, range(dim), (1, -1), indexing="ij"), -1).reshape(-1, 3)
        gradients = gather(chunks(_gradient, rows, fitted, noise), len(rows)).astype(float)
        if not np.isfinite(gradients).all():
            raise NoResponse("Linear response needs finite gradients at the guide's draws.")
        plus, minus = np.moveaxis(gradients.reshape(len(draws), dim, 2, dim), 2, 0)
        hessians = (plus - minus) / (2 * DIFFERENCE)
        for hessian, draw in zip(hessians, noise[draws], strict=True):
            share = (hessian + hessian.T) / (2 * len(noise))
            means += share
            cross += share * draw
            scales += share * np.outer(draw, draw)
    return means - cross @ np.linalg.solve(scales + np.eye(dim), cross.T)


def _gradient(row: Array, fitted: Fitted, noise: Array) -> Array:
    """The energy's gradient at one draw, after a shift along one axis."""
    draw, axis, sign = row
    q, key = fitted.gaussian, jax.random.fold_in(jax.random.key(0), draw)

    def energy(shift: Array) -> Array:
        moved = q.with_mean(q.mean() + q.colour(shift))
        # A model may read the guide's parameters, so they move too.
        params = {**fitted.params, **fitted.program.binding.write(moved.blocks)}
        found = replace(fitted, params=params).draw_at(key, moved.mean() + q.colour(noise[draw]))
        return found.log_q - found.log_p

    shift = DIFFERENCE * sign * (jnp.arange(q.dim) == axis)
    try:
        return jax.grad(energy)(shift)
    except ValueError:  # A while loop has no reverse-mode derivative.
        return jax.jacfwd(energy)(shift)
