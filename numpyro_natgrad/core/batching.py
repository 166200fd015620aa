"""Evaluate a function at many points, in chunks of bounded memory."""

import math
from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# The values that one chunk may compute. Far more than this falls out of the processor's cache.
CHUNK_ELEMENTS = 2**21
# However large a point, so many go together: they share each pass over the data.
MIN_CHUNK = 4


def footprint(fn: Callable[[Any, Any], Array], varying: Any, fixed: Any) -> tuple[int, bool]:
    """How many values `fn` computes from its first argument, and whether its result is one."""
    jaxpr, count = jax.make_jaxpr(fn)(varying, fixed).jaxpr, len(jax.tree.leaves(varying))
    size, varies = _follow(jaxpr, [i < count for i in range(len(jaxpr.invars))])
    return size, varies[0]


def _follow(jaxpr: Any, inputs: list[bool]) -> tuple[int, list[bool]]:
    """The size of all that the flagged inputs reach, and which outputs are among it."""
    reached = {id(var) for var in compress(jaxpr.invars, inputs)}
    size = 0
    for equation in jaxpr.eqns:
        flags = [id(var) in reached for var in equation.invars]
        if not any(flags):
            continue
        if equation.primitive.name == "jit":
            inner, varies = _follow(equation.params["jaxpr"].jaxpr, flags)
        else:
            inner = sum(math.prod(getattr(var.aval, "shape", ())) for var in equation.outvars)
            varies = [True] * len(equation.outvars)
        reached.update(map(id, compress(equation.outvars, varies)))
        size += inner
    return size, [id(var) in reached for var in jaxpr.outvars]


def map_in_chunks(
    fn: Callable[[Array], Any], points: Array, elements: int, least: int = MIN_CHUNK
) -> Any:
    """`vmap(fn)(points)`, where each point computes `elements` values."""
    chunks = math.ceil(len(points) / max(least, CHUNK_ELEMENTS // max(elements, 1)))
    if chunks == 1:
        return jax.vmap(fn)(points)
    # Padding keeps to one compiled body; `lax.map` would compile a second for the remainder.
    size = math.ceil(len(points) / chunks)
    padding = [(0, chunks * size - len(points))] + [(0, 0)] * (points.ndim - 1)
    padded = jnp.pad(points, padding, mode="edge").reshape(chunks, size, *points.shape[1:])
    results = jax.lax.map(jax.checkpoint(jax.vmap(fn)), padded)
    return jax.tree.map(lambda x: x.reshape(chunks * size, *x.shape[2:])[: len(points)], results)
