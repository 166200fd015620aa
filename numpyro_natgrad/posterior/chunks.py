"""Many draws from one small program: any count compiles once, and only the output takes memory."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_natgrad.core.batching import CHUNK_ELEMENTS, MIN_CHUNK, footprint
from numpyro_natgrad.posterior.fitted import Fitted

# Larger chunks are no faster, and waste more on padding.
MAX_CHUNK = 250
# Compiling is most of a first call, and the higher levels make these programs no faster.
COMPILER_OPTIONS = {"xla_backend_optimization_level": 1}


def chunks(fn: Callable[..., Any], rows: np.ndarray, fitted: Fitted, *args: Any) -> Iterator[Any]:
    """`fn(row, fitted, *args)` for all the rows, as NumPy arrays with a few rows in each."""
    leaves, structure = jax.tree.flatten((rows[0], fitted, args))
    compiled, key = fitted.cache, (fn, structure, tuple(map(jax.typeof, leaves)))
    if key not in compiled:
        call = partial(_call, fn)
        size = CHUNK_ELEMENTS // max(footprint(call, rows[0], (fitted, *args))[0], 1)
        run = jax.jit(jax.vmap(call, (0, None)), compiler_options=COMPILER_OPTIONS)
        compiled[key] = run, min(max(size, MIN_CHUNK), MAX_CHUNK)
    run, size = compiled[key]
    shared = jax.device_put((fitted, *args))

    def launch(start: int) -> Any:
        return run(rows.take(np.arange(start, start + size), axis=0, mode="clip"), shared)

    ahead = launch(0)
    for start in range(0, len(rows), size):
        part = jax.tree.map(partial(_first, len(rows) - start), ahead)
        if start + size < len(rows):
            ahead = launch(start + size)  # The device works on it while the caller has this one.
        yield part


def gather(parts: Iterator[Any], count: int) -> Any:
    """Join chunks of `count` rows in all, without holding them twice."""
    whole, start = None, 0
    for part in parts:
        if whole is None:
            whole = jax.tree.map(lambda x: np.empty((count, *x.shape[1:]), x.dtype), part)
        for target, rows in zip(jax.tree.leaves(whole), jax.tree.leaves(part), strict=True):
            target[start : start + len(rows)] = rows
        start += len(rows)
    return whole


def _call(fn: Callable[..., Any], row: Any, shared: tuple) -> Any:
    return fn(row, *shared)


def _first(count: int, array: Any) -> np.ndarray:
    return np.asarray(array)[:count]
