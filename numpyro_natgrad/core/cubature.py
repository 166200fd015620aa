"""A randomised third-degree cubature for the standard normal.

The points are 0 and ±rq, for orthonormal directions q and radii r ~ χ(d + 2). The rule is
unbiased for any integrand, and exact for cubics when the directions make whole frames.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

# Fewer directions save little, since a step's fixed costs then dominate, and add noise.
MIN_DIRECTIONS = 16
# Up to this dimension a whole frame costs no more than an iterative solve with fewer directions.
MAX_FRAME_DIM = 128
# A row of width n learns its shape in one step from this many times n random directions.
DIRECTIONS_PER_WIDTH = 4


class Probes(NamedTuple):
    offsets: Array  # (k, d): each is used with both signs
    weights: Array  # (k,): of each sign; the centre has the rest

    @property
    def is_whole(self) -> bool:
        count, dim = self.offsets.shape
        return count % dim == 0

    @property
    def points(self) -> Array:
        """The centre, then the + points, then the − points."""
        return jnp.concatenate([jnp.zeros_like(self.offsets[:1]), self.offsets, -self.offsets])

    def first(self, count: int) -> "Probes":
        """The cubature of the first directions alone."""
        count = min(count, len(self.weights))
        return Probes(self.offsets[:count], self.weights[:count] * len(self.weights) / count)

    def mean(self, values: Array) -> Array:
        """The expectation, from values at `points`."""
        centre, plus, minus = jnp.split(values, [1, 1 + len(self.weights)])
        return centre[0] + jnp.tensordot(self.weights, (plus - centre) + (minus - centre), 1)

    def odd_part(self, values: Array) -> Array:
        """The rows o for which oᵀ offsets estimates E[f εᵀ]."""
        _, plus, minus = jnp.split(values, [1, 1 + len(self.weights)])
        return self.weights[:, None] * (plus - minus)


def count_directions(dim: int, width: int, step_size: float = 1.0) -> int:
    """How many directions a step takes. Small steps need fewer, as their iterates average."""
    if dim <= MAX_FRAME_DIM:
        return dim * math.ceil(MIN_DIRECTIONS / dim)
    # A small step stays stable on half the directions that its share of a full one would be.
    wanted = math.ceil(DIRECTIONS_PER_WIDTH * width * step_size * (1 + step_size) / 2)
    return min(dim, max(MIN_DIRECTIONS, wanted))


def standard_normal(key: Array, shape: tuple[int, ...]) -> Array:
    # Without the barrier, XLA compiles the long inverse error function into each use.
    return jax.lax.optimization_barrier(jax.random.normal(key, shape))


def draw_probes(key: Array, dim: int, count: int) -> Probes:
    frames, size = (count // dim, dim) if count >= dim else (1, count)
    normal = standard_normal(key, (frames, size, dim + 2))
    # A normal vector's length is independent of its direction, so one draw gives both.
    radii = jnp.linalg.norm(normal, axis=-1).reshape(-1)
    directions = jnp.linalg.qr(normal[..., :dim].mT)[0].mT.reshape(-1, dim)
    return Probes(radii[:, None] * directions, dim / (2 * count * radii**2))
