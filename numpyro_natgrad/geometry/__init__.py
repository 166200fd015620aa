"""Gaussian families behind one interface."""

from typing import NamedTuple

from jax import Array


class Diagonal(NamedTuple):
    mean: Array  # (rows,)
    scale: Array  # (rows,)


class Dense(NamedTuple):
    mean: Array  # (rows, n)
    root: Array  # (rows, n, n), lower triangular with a positive diagonal


class LowRank(NamedTuple):
    """Covariance diag(scale) (I + factor factorᵀ) diag(scale)."""

    mean: Array  # (rows, n)
    scale: Array  # (rows, n)
    factor: Array  # (rows, n, rank)


Block = Diagonal | Dense | LowRank
