"""Linear algebra on very many tiny matrices, where a library call for each would dominate."""

import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad.geometry import linalg

# Up to this width the recurrences are written out. Their length grows as its cube.
MAX_UNROLLED = 3


def product(left: Array, right: Array) -> Array:
    if left.shape[-1] > MAX_UNROLLED:
        return left @ right
    return sum(left[..., :, i, None] * right[..., None, i, :] for i in range(left.shape[-1]))  # type: ignore[return-value]


def cholesky(matrix: Array) -> Array:
    """The lower factor; NaN where the matrix is not positive definite."""
    width = matrix.shape[-1]
    if width > MAX_UNROLLED:
        return linalg.cholesky(matrix)
    columns: list[Array] = []
    for i in range(width):
        column = matrix[..., i] - sum(earlier * earlier[..., i, None] for earlier in columns)
        columns.append(jnp.where(jnp.arange(width) < i, 0, column / column[..., i, None] ** 0.5))
    return jnp.stack(columns, -1)


def invert_lower(lower: Array) -> Array:
    identity = jnp.broadcast_to(linalg.identity_like(lower), lower.shape)
    if lower.shape[-1] > MAX_UNROLLED:
        return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    rows: list[Array] = []
    for i in range(lower.shape[-1]):
        known = sum(lower[..., i, j, None] * row for j, row in enumerate(rows))
        rows.append((identity[..., i, :] - known) / lower[..., i, i, None])
    return jnp.stack(rows, -2)


def sandwich(outer: Array, inner: Array) -> Array:
    """outer · inner · outerᵀ."""
    return product(product(outer, inner), outer.mT)
