"""Several independent blocks as one Gaussian over flat vectors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_natgrad.geometry import Block, Dense, Sites

Weight = Array | float


def by_row(values: Weight, like: Array) -> Weight:
    """Shape one value a row so that it broadcasts against `like`."""
    return jnp.reshape(values, (-1,) + (1,) * (like.ndim - 1)) if jnp.ndim(values) else values


class Product(NamedTuple):
    """Blocks, and the weight in the loss of each of their rows (scale × mask)."""

    blocks: tuple[Block, ...]
    weights: tuple[Weight, ...]

    @property
    def dim(self) -> int:
        return sum(block.mean.size for block in self.blocks)

    @property
    def width(self) -> int:
        return max(block.width for block in self.blocks)

    @property
    def is_one_dense(self) -> bool:
        """Whether the covariance itself can hold all of the curvature. Groups hold their own."""
        blocks = [block for block in self.blocks if not isinstance(block, Sites)]
        is_single = len(blocks) == 1 and len(blocks[0].mean) == 1
        return is_single and (isinstance(self.blocks[0], Dense) or self.dim == 1)

    def split(self, flat: Array) -> tuple[Array, ...]:
        ends = np.cumsum([block.mean.size for block in self.blocks], dtype=int)
        parts = jnp.split(flat, ends, axis=-1)[:-1]
        return tuple(
            part.reshape(*flat.shape[:-1], *block.mean.shape)
            for part, block in zip(parts, self.blocks, strict=True)
        )

    def join(self, parts: Sequence[Array]) -> Array:
        flat = [
            part.reshape(*part.shape[: part.ndim - block.mean.ndim], block.mean.size)
            for part, block in zip(parts, self.blocks, strict=True)
        ]
        return jnp.concatenate(flat, -1) if flat else jnp.zeros(0)

    def select(self, flags: Sequence[bool]) -> "Product":
        """The flagged blocks alone."""
        blocks = tuple(itertools.compress(self.blocks, flags))
        return Product(blocks, tuple(itertools.compress(self.weights, flags)))

    def coordinates(self, flags: Sequence[bool]) -> np.ndarray | slice:
        """Where the flagged blocks lie in a flat vector."""
        sizes = [block.mean.size for block in self.blocks]
        return slice(None) if all(flags) else np.flatnonzero(np.repeat(flags, sizes))

    def mean(self) -> Array:
        return self.join([block.mean for block in self.blocks])

    def with_mean(self, mean: Array) -> "Product":
        pairs = zip(self.blocks, self.split(mean), strict=True)
        return self._replace(blocks=tuple(block._replace(mean=part) for block, part in pairs))

    def _each(self, method: str, flat: Array) -> Array:
        pairs = zip(self.blocks, self.split(flat), strict=True)
        return self.join([getattr(block, method)(part) for block, part in pairs])

    def colour(self, noise: Array) -> Array:
        return self._each("colour", noise)

    def pull(self, gradient: Array) -> Array:
        return self._each("pull", gradient)

    def push(self, slope: Array) -> Array:
        return self._each("push", slope)

    def spread(self, values: Sequence[Weight]) -> Weight:
        """One value for each coordinate, from one for each block or each row."""
        if all(isinstance(value, float) and value == values[0] for value in values):
            return values[0]
        pairs = zip(values, self.blocks, strict=True)
        return self.join([jnp.broadcast_to(by_row(v, b.mean), b.mean.shape) for v, b in pairs])

    def distance(self, other: "Product") -> Array:
        pairs: Any = zip(self.blocks, other.blocks, strict=True)
        return sum((a.distance(b) for a, b in pairs), jnp.zeros(()))

    def averaged(self, other: "Product", weight: Array) -> "Product":
        pairs: Any = zip(self.blocks, other.blocks, strict=True)
        return self._replace(blocks=tuple(a.averaged(b, weight) for a, b in pairs))

    def entropy(self) -> Array:
        total = jnp.zeros(())
        for block, weight in zip(self.blocks, self.weights, strict=True):
            constant = block.mean[0].size * math.log(2 * math.pi * math.e) / 2
            total += (weight * (block.log_det() + constant)).sum()
        return total
