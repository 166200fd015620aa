"""`jax.jit` with less of LLVM's optimisation, since compiling is most of a small fit."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

# For code that runs once in a fit: optimising it would cost more than it saves.
RUN_ONCE = 0
# For steps. On the benchmark posteriors, the default of 3 compiles for longer and is no faster.
RUN_OFTEN = 1


def is_transformed() -> bool:
    """Whether the caller is inside `jit`, `vmap` or the like, even with concrete arguments."""
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return current != get_opaque_trace_state()


class Jitted:
    """`fn`, compiled at this optimisation level on a CPU. XLA needs its default on a GPU."""

    def __init__(self, fn: Callable[..., Any], level: int, static: Sequence[str] = ()) -> None:
        self.nested = self.outermost = jax.jit(fn, static_argnames=static)
        if jax.default_backend() == "cpu" and not jax.config.read("jax_disable_most_optimizations"):
            options = {"xla_backend_optimization_level": level}
            self.outermost = jax.jit(fn, static_argnames=static, compiler_options=options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # JAX takes options only from the outermost `jit`.
        return (self.nested if is_transformed() else self.outermost)(*args, **kwargs)
