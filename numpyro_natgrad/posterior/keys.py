"""A key for each draw, made on the host: each split inside a program is slow to compile."""

import jax
import numpy as np
from jax import Array

# Streams that share nothing. The draws are one, so that `diagnose` and `to_arviz` agree on them.
DRAWS, SIMULATIONS, RESAMPLING = range(3)


def generator(key: Array, stream: int) -> np.random.Generator:
    return np.random.default_rng([stream, *np.asarray(jax.random.key_data(key)).tolist()])


def key_data(key: Array, stream: int, *shape: int) -> np.ndarray:
    """The data of an array of keys, whose first rows do not depend on how many there are."""
    return generator(key, stream).integers(2**32, size=(*shape, 2), dtype=np.uint32)


def as_keys(data: Array) -> Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")
