"""What each output of a function is computed from, found without running it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

# Where these keep the number of elements, they keep their values and order too.
RESHAPES = {"broadcast_in_dim", "convert_element_type", "reshape", "slice", "squeeze"}


class Origin(NamedTuple):
    sources: frozenset = frozenset()
    verbatim: bool = False  # it is its one source, at most reshaped


class Output:
    """An array that the function returned. Not a tuple, so that it is a pytree leaf."""

    def __init__(self, position: int, origin: Origin) -> None:
        self.position = position
        self.sources, self.verbatim = origin


class Dataflow:
    """Traces `fn(inputs)`. Each key of `inputs` is a source; `outputs` mirrors the result.

    Values that `fn` takes from an enclosing `jit` or `vmap` have the source `enclosing`.
    """

    def __init__(self, fn: Callable, inputs: Mapping[Any, Any], enclosing: Any) -> None:
        self._graph, result = jax.make_jaxpr(
            lambda *values: fn(dict(zip(inputs, values, strict=True))), return_shape=True
        )(*inputs.values())
        self._input_sources = [key for key in inputs for _ in jax.tree.leaves(inputs[key])]
        jaxpr = self._graph.jaxpr

        origins = {
            var: Origin(frozenset([source]), verbatim=True)
            for var, source in zip(jaxpr.invars, self._input_sources, strict=True)
        }
        for var, value in zip(jaxpr.constvars, self._graph.consts, strict=True):
            origins[var] = Origin(frozenset([enclosing] if _is_tracer(value) else []))

        def origin(var: Any) -> Origin:
            return Origin() if isinstance(var, Literal) else origins[var]

        for eqn in jaxpr.eqns:
            sources = frozenset().union(*(origin(var).sources for var in eqn.invars))
            verbatim = _only_reshapes(eqn) and origin(eqn.invars[0]).verbatim
            origins.update(dict.fromkeys(eqn.outvars, Origin(sources, verbatim)))

        outputs = [Output(position, origin(var)) for position, var in enumerate(jaxpr.outvars)]
        self.outputs = jax.tree.unflatten(jax.tree.structure(result), outputs)

    def evaluate(self, outputs: Any, trials: Sequence[Mapping[Any, np.ndarray]]) -> list[Any]:
        """The pytree `outputs` in NumPy, for each trial's values of the sources that it needs."""
        jaxpr = self._graph.jaxpr

        def run(values: list) -> Any:
            # What the outputs do not need becomes zeros, which are pruned before compilation.
            given = dict(zip(trials[0], values, strict=True))
            consts = [
                jnp.zeros(c.shape, c.dtype) if _is_tracer(c) else c for c in self._graph.consts
            ]
            inputs = [
                given[source] if source in given else jnp.zeros(aval.shape, aval.dtype)
                for source, aval in zip(self._input_sources, self._graph.in_avals, strict=True)
            ]
            results = jax.core.eval_jaxpr(jaxpr, consts, *inputs)
            return jax.tree.map(lambda output: results[output.position], outputs)

        # Compiled ahead of time, it runs at once even inside the caller's `jit`.
        compiled = jax.jit(run).lower(list(trials[0].values())).compile()
        return [jax.tree.map(np.asarray, compiled(list(trial.values()))) for trial in trials]


def _is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _only_reshapes(eqn: Any) -> bool:
    if eqn.primitive.name not in RESHAPES:
        return False
    before, after = eqn.invars[0].aval, eqn.outvars[0].aval
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    return (
        before.size == after.size and jnp.issubdtype(after.dtype, jnp.floating) and not transposes
    )
