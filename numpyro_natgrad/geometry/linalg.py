"""Linear algebra on stacks of matrices. A diagonal Gaussian is a stack of 1 × 1 ones."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Move(NamedTuple):
    """The Gaussian N(mean, root rootᵀ) after a step, in the coordinates of the one before it."""

    mean: Array  # (rows, n)
    root: Array  # (rows, n, n), lower triangular


# A rule at a set step size: the gradient (rows, n) and curvature (rows, n, n) give a move.
Mover = Callable[[Array, Array], Move]


def identity_like(matrix: Array) -> Array:
    return jnp.eye(matrix.shape[-1], dtype=matrix.dtype)


def symmetrise(matrix: Array) -> Array:
    return (matrix + matrix.mT) / 2


def times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector[..., None, :]).sum(-1)


def cholesky(matrix: Array) -> Array:
    """The lower factor; NaN where the matrix is not positive definite."""
    if matrix.shape[-1] == 1:
        return jnp.sqrt(jnp.where(matrix > 0, matrix, jnp.nan))
    return lax.linalg.cholesky(matrix, symmetrize_input=False)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """Ascending eigenvalues, and eigenvectors in columns."""
    if matrix.shape[-1] == 1:
        return matrix[..., 0], jnp.ones_like(matrix)
    return jnp.linalg.eigh(matrix, symmetrize_input=False)


def compose(values: Array, vectors: Array) -> Array:
    """The inverse of `eigh`."""
    return (vectors * values[..., None, :]) @ vectors.mT


def root_from_precision(precision: Array) -> Array:
    """The lower triangular T with TTᵀ = precision⁻¹, without forming that inverse."""
    if precision.shape[-1] == 1:
        return 1 / cholesky(precision)
    upper = jnp.flip(cholesky(jnp.flip(precision, (-2, -1))), (-2, -1))
    identity = jnp.broadcast_to(identity_like(upper), upper.shape)
    return lax.linalg.triangular_solve(upper, identity, left_side=True, transpose_a=True)
