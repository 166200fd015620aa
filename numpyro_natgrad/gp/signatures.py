"""Tell whether two functions compute the same thing.

`optax.adam(0.01)` and a `lambda` are new objects at each call, so going by identity would compile
afresh every time; and one function object can change with the variables that it reads.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal


def signature(fn: Callable[..., Any], *args: Any) -> Hashable:
    """Equal for functions with the same operations and constants, on arguments like these."""
    jaxpr = jax.make_jaxpr(lambda *args: fn(*args))(*args)
    constants = list(_constants(jaxpr))
    if jaxpr.effects or any(isinstance(constant, Tracer) for constant in constants):
        return object()
    digest = hashlib.sha256(str(jaxpr).encode())
    for constant in constants:
        is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.digest()


def _constants(jaxpr: Any) -> Iterator[Any]:
    """The values in a jaxpr and in those that it calls, which its text leaves out."""
    yield from getattr(jaxpr, "consts", ())
    yield from (atom.val for atom in jaxpr.outvars if isinstance(atom, Literal))
    for equation in jaxpr.eqns:
        yield from (atom.val for atom in equation.invars if isinstance(atom, Literal))
        for param in jax.tree.leaves(equation.params):
            if hasattr(param, "eqns"):
                yield from _constants(param)
