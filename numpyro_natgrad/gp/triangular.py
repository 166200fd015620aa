"""Products and solves that skip what a triangular or symmetric matrix makes unnecessary."""

from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad import sharding
from numpyro_natgrad.geometry import linalg

# XLA has only the general product. In halves, a matrix of more rows than this spares a quarter of
# the arithmetic, which is more than the copies cost. Quarters would spare no more.
MAX_WHOLE = 128


def solve(lower: Array, right: Array, transposed: bool = False) -> Array:
    """L⁻¹right or L⁻ᵀright, for a vector or a matrix."""
    # Solving for the transpose is nearer LAPACK's own layout, and saves copies.
    rows = right.reshape(len(right), -1).T
    solver = partial(
        lax.linalg.triangular_solve, left_side=False, lower=True, transpose_a=not transposed
    )
    if (devices := sharding.shares(right)) > 1 and len(rows) > len(lower):
        # XLA splits a stack of solves over devices, but would gather the columns of one.
        stack = jnp.broadcast_to(lower, (devices, *lower.shape))
        return lax.collapse(solver(stack, sharding.by_share(rows, devices)), 0, 2)[: len(rows)].T
    return solver(lower, rows).T.reshape(right.shape)


def inverse_transpose(lower: Array) -> Array:
    """L⁻ᵀ, by substitution in Lᵀ, so that L⁻¹L is the identity to rounding."""
    if len(lower) <= MAX_WHOLE:
        return solve(lower, linalg.identity_like(lower), transposed=True)
    half = len(lower) // 2
    first, second = inverse_transpose(lower[:half, :half]), inverse_transpose(lower[half:, half:])
    corner = -solve(lower[:half, :half], lower[half:, :half].T @ second, transposed=True)
    return jnp.block([[first, corner], [jnp.zeros_like(corner.T), second]])


def transpose_times(triangle: Array, right: Array, *, is_lower: bool) -> Array:
    """triangleᵀ right, for a triangular matrix or a stack of them."""

    def product(rows: slice, columns: slice) -> Array:
        return jnp.einsum("...ij,in->...jn", triangle[..., rows, columns], right[rows])

    whole, first, second = slice(None), slice(len(right) // 2), slice(len(right) // 2, None)
    if len(right) <= MAX_WHOLE:
        return product(whole, whole)
    top, bottom = (whole, second) if is_lower else (first, whole)
    return jnp.concatenate([product(top, first), product(bottom, second)], -2)


def weighted_gram(columns: Array, weights: Array) -> Array:
    """Σ weight_i a_i a_iᵀ over the columns a_i of a matrix, or of each in a stack."""

    def block(left: Array, right: Array) -> Array:
        return jnp.einsum("...in,...jn->...ij", left * weights[..., None, :], right)

    if columns.shape[-2] <= MAX_WHOLE:
        return block(columns, columns)
    top, bottom = jnp.split(columns, [columns.shape[-2] // 2], -2)
    corner = block(bottom, top)
    return jnp.block([[block(top, top), corner.mT], [corner, block(bottom, bottom)]])
