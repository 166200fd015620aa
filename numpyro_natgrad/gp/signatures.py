"""Tell whether two functions compute the same thing.

`optax.adam(0.01)` and a `lambda` are new objects at each call, so going by identity would compile
afresh every time; and one function object can change with the variables that it reads.
"""

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import jaxpr_as_fun


def signature(fn: Callable[..., Any], *args: Any) -> Hashable:
    """Equal for functions with the same operations and constants, on arguments like these."""
    jaxpr = jax.make_jaxpr(lambda *args: fn(*args))(*args)
    if jaxpr.effects or any(isinstance(constant, Tracer) for constant in jaxpr.consts):
        return object()
    # Only the jaxpr shows where gradients stop, and only the lowered text has nested constants.
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in jaxpr.in_avals]
    text = str(jaxpr) + jax.jit(jaxpr_as_fun(jaxpr)).lower(*shapes).as_text()
    digest = hashlib.sha256(text.encode())
    for constant in jaxpr.consts:
        is_key = jax.dtypes.issubdtype(constant.dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.digest()
