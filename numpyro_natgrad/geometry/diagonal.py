"""Gaussians with independent coordinates."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.geometry import linalg
from numpyro_natgrad.trees import blend


class Diagonal(NamedTuple):
    """Independent Gaussians N(mean, scale²), one a row."""

    mean: Array  # (rows,)
    scale: Array  # (rows,)

    @property
    def width(self) -> int:
        return 1

    def colour(self, noise: Array) -> Array:
        return self.scale * noise

    def pull(self, gradient: Array) -> Array:
        return self.scale * gradient

    def push(self, slope: Array) -> Array:
        return slope / self.scale

    def log_det(self) -> Array:
        return jnp.log(self.scale)

    def sd(self) -> Array:
        return self.scale

    def conditional_sd(self) -> Array:
        return self.scale

    def curvature(self, left: Array, right: Array, offset: Array | float) -> Array:
        return (left * right).sum(0) + offset

    def curvature_from(self, gradient: "Diagonal") -> Array:
        return self.scale * gradient.scale

    def excess(self, curvature: Array) -> Array:
        return curvature - 1

    def step(self, slope: Array, curvature: Array, mover: linalg.Mover, size: Array) -> "Diagonal":
        move = mover(slope[:, None], curvature[:, None, None])
        return Diagonal(self.mean + self.scale * move.mean[:, 0], self.scale * move.root[:, 0, 0])

    def distance(self, other: "Diagonal") -> Array:
        return ((other.scale / self.scale - 1) ** 2).sum()

    def averaged(self, other: "Diagonal", weight: Array) -> "Diagonal":
        return blend(weight, self, other)

    def scaled(self, factor: Array) -> "Diagonal":
        return Diagonal(self.mean, factor * self.scale)
