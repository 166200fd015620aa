"""Visit many rows a chunk at a time, so that K(Z, X) is never held whole."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_natgrad import sharding

# The most entries of K(Z, X), or of any other matrix with a column for each row, held at once.
CHUNK_ENTRIES = 2**21


def most_rows(width: int) -> int:
    """The rows in a chunk, when each has `width` entries. K(Z, Z) is that large already."""
    return max(CHUNK_ENTRIES // width, width)


def sum_over_chunks(fn: Callable[[Any, Array], Any], rows: Any, most: int) -> Any:
    """Add up `fn(chunk, is_counted)` over equal chunks of at most `most` rows.

    The last chunk overlaps the one before it, since padding would copy the data. On a mesh, a
    chunk has that many of each device's rows.
    """
    arrays, structure = jax.tree.flatten(rows)
    total, devices = len(arrays[0]), sharding.shares(arrays[0])
    arrays, share = [sharding.by_share(x, devices) for x in arrays], -(-total // devices)
    count, size = _layout(share, most)

    @jax.jit  # Its shapes and the loop then share one trace.
    def term(index: Array) -> Any:
        start = jnp.minimum(index * size, share - size)
        places = start + jnp.arange(size)
        is_new = (places >= index * size) & (share * jnp.arange(devices)[:, None] + places < total)
        chunk = [lax.collapse(lax.dynamic_slice_in_dim(x, start, size, 1), 0, 2) for x in arrays]
        return fn(jax.tree.unflatten(structure, chunk), is_new.ravel())

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    return lax.fori_loop(0, count, lambda i, sums: jax.tree.map(jnp.add, sums, term(i)), zero)


def map_over_chunks(fn: Callable[[Array], Any], rows: Array, most: int) -> Any:
    """`fn(rows)`, for a function of each row alone. Its gradient computes each chunk again."""
    if len(rows) <= most:
        return fn(rows)
    own = sharding.by_share(rows, sharding.shares(rows))
    devices, share = own.shape[:2]
    count, size = _layout(share, most)
    padded = jnp.pad(own, ((0, 0), (0, count * size - share), (0, 0)), mode="edge")
    chunks = padded.reshape(devices, count, size, -1).swapaxes(0, 1)
    results = lax.map(jax.checkpoint(fn, prevent_cse=False), lax.collapse(chunks, 1, 3))

    def in_order(result: Array) -> Array:
        result = result.reshape(count, devices, size, *result.shape[2:]).swapaxes(0, 1)
        return lax.collapse(lax.collapse(result, 1, 3)[:, :share], 0, 2)[: len(rows)]

    return jax.tree.map(in_order, results)


def predict_in_chunks(
    moments: Callable[[np.ndarray], tuple[Array, Array]], inputs: Any, most: int
) -> tuple[np.ndarray, np.ndarray]:
    """The means and variances, gathered on the host. Equal chunks compile `moments` once."""
    inputs = np.asarray(inputs)
    if not inputs.ndim or not len(inputs):
        raise ValueError(f"inputs must have at least one row; got shape {inputs.shape}.")
    size, results = _layout(len(inputs), most)[1], None
    for start in range(0, len(inputs), size):
        rows = slice(min(start, len(inputs) - size), start + size)
        found = np.asarray(moments(inputs[rows]))
        if results is None:
            results = np.empty((2, len(inputs), *found.shape[2:]), found.dtype)
        results[:, rows] = found
    assert results is not None
    return results[0], results[1]


def _layout(total: int, most: int) -> tuple[int, int]:
    """The number of chunks, and the rows in each."""
    count = -(-total // most)
    return count, -(-total // count)
