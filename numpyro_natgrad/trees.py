"""Arithmetic on pytrees."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def choose(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)


def all_finite(tree: Any) -> Array:
    return jnp.all(jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]))


def blend(weight: Array, old: Any, new: Any) -> Any:
    """A running average, which a weight of 1 resets even from a value that is not finite."""

    def mix(a: Array, b: Array) -> Array:
        return jnp.where(weight == 1, b, a + weight * (b - a)).astype(a.dtype)

    return jax.tree.map(mix, old, new)


def dot(left: Any, right: Any) -> Array:
    pairs = zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True)
    return sum(((a * b).sum() for a, b in pairs), jnp.zeros(()))
