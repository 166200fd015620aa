"""Gaussians with a full covariance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad.geometry import linalg
from numpyro_natgrad.trees import blend


class Dense(NamedTuple):
    """Independent Gaussians N(mean, root rootᵀ), one a row."""

    mean: Array  # (rows, n)
    root: Array  # (rows, n, n), lower triangular with a positive diagonal

    @property
    def width(self) -> int:
        return self.mean.shape[-1]

    def colour(self, noise: Array) -> Array:
        return jnp.einsum("rij,...rj->...ri", self.root, noise)

    def pull(self, gradient: Array) -> Array:
        return jnp.einsum("rij,...ri->...rj", self.root, gradient)

    def push(self, slope: Array) -> Array:
        columns = jnp.moveaxis(slope, 0, -1)
        solved = lax.linalg.triangular_solve(
            self.root, columns, left_side=True, lower=True, transpose_a=True
        )
        return jnp.moveaxis(solved, -1, 0)

    def log_det(self) -> Array:
        return jnp.log(jnp.diagonal(self.root, axis1=-2, axis2=-1)).sum(-1)

    def sd(self) -> Array:
        return jnp.linalg.norm(self.root, axis=-1)

    def conditional_sd(self) -> Array:
        # The diagonal conditions each coordinate on the earlier ones only, which is enough to
        # expose any tight direction at its last coordinate.
        return jnp.diagonal(self.root, axis1=-2, axis2=-1)

    def curvature(self, left: Array, right: Array, offset: Array | float) -> Array:
        outer = linalg.symmetrise(jnp.einsum("kri,krj->rij", left, right))
        return outer + jnp.reshape(offset, (-1, 1, 1)) * linalg.identity_like(outer)

    def curvature_from(self, gradient: "Dense") -> Array:
        pulled = self.root.mT @ gradient.root
        return jnp.tril(pulled) + jnp.tril(pulled, -1).mT

    def excess(self, curvature: Array) -> Array:
        return curvature - linalg.identity_like(curvature)

    def step(self, slope: Array, curvature: Array, mover: linalg.Mover, size: Array) -> "Dense":
        move = mover(slope, curvature)
        return Dense(self.mean + self.colour(move.mean), self.root @ move.root)

    def distance(self, other: "Dense") -> Array:
        change = lax.linalg.triangular_solve(
            self.root, other.root - self.root, left_side=True, lower=True
        )
        return (linalg.symmetrise(change) ** 2).sum()

    def averaged(self, other: "Dense", weight: Array) -> "Dense":
        return blend(weight, self, other)

    def scaled(self, factor: Array) -> "Dense":
        return Dense(self.mean, factor * self.root)
