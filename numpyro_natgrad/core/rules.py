"""Turn a gradient, a curvature and a step size into a move."""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad.geometry import linalg
from numpyro_natgrad.geometry.linalg import Move

# A variance may grow tenfold in one step: the estimate says nothing about what lies further out.
MIN_PRECISION = 0.1
# It may shrink a thousandfold. An overshrunk direction would take many steps to regrow.
MAX_PRECISION = 1e3
# Eigenvalues under this many roundings of the largest are noise.
EIGENVALUE_ROUNDINGS = 100


def stepped_precision(curvature: Array, size: Array) -> Array:
    """I + αG, written so that a tiny curvature keeps its digits."""
    return (1 - size) * linalg.identity_like(curvature) + size * curvature


def default_move(slope: Array, curvature: Array, size: Array, clamp: Array) -> Move:
    """The textbook step P′ = I + αG, P′m′ = −αg; with `clamp`, P′ is kept within safe bounds."""
    precision = stepped_precision(curvature, size)

    def clamped() -> tuple[Array, Array]:
        values, vectors = linalg.eigh(precision)
        values = jnp.abs(values)
        noise = EIGENVALUE_ROUNDINGS * jnp.finfo(values.dtype).eps * values.max(-1, keepdims=True)
        values = jnp.maximum(values, jnp.maximum(noise, MIN_PRECISION))
        kept = jnp.minimum(values, MAX_PRECISION)
        # The mean moves by the whole curvature, however little the covariance may shrink.
        damped = linalg.times(vectors, linalg.times(vectors.mT, slope) * kept / values)
        return damped, linalg.compose(kept, vectors)

    # An eigendecomposition costs ten factorisations, and is not needed near the optimum.
    margin = linalg.cholesky(precision - MIN_PRECISION * linalg.identity_like(precision))
    is_within = jnp.isfinite(margin).all() & (jnp.abs(precision).sum(-1).max() < MAX_PRECISION)
    slope, precision = lax.cond(clamp & ~is_within, clamped, lambda: (slope, precision))
    root = linalg.root_from_precision(precision)
    return Move(-size * linalg.times(root, linalg.times(root.mT, slope)), root)


class Rule:
    """How a step stays inside the cone of positive-definite precisions."""


def as_rule(rule: Rule | str | None) -> Rule | None:
    if rule is not None:
        raise NotImplementedError("Only the default rule is available.")
    return rule
