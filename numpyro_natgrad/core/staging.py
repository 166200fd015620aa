"""Split a function in two, so that what only its first argument decides is computed once."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal


def staged(
    fn: Callable[[Any, Any], Array], early: Any, late: Any
) -> tuple[Callable[[Any], list], Callable[[list, Any], Array]]:
    """`prepare` and `finish`, with `finish(prepare(a), b) == fn(a, b)` for arguments like these.

    XLA would repeat the first stage inside every loop and branch that calls `fn`.
    """
    graph = jax.make_jaxpr(fn)(early, late)
    jaxpr, count = graph.jaxpr, len(jax.tree.leaves(early))
    waiting = set(jaxpr.invars[count:])
    first, second = [], []
    for equation in jaxpr.eqns:
        if equation.effects or waiting.intersection(_variables(equation.invars)):
            waiting.update(equation.outvars)
            second.append(equation)
        else:
            first.append(equation)
    used = [*(var for equation in second for var in equation.invars), *jaxpr.outvars]
    waiting.update(jaxpr.constvars)
    shared = [var for var in dict.fromkeys(_variables(used)) if var not in waiting]

    def run(equations: list, inputs: list, outputs: list, values: list) -> list:
        part = jaxpr.replace(
            eqns=equations,
            invars=inputs,
            outvars=outputs,
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        return jax.core.eval_jaxpr(part, graph.consts, *values)

    def prepare(early: Any) -> list:
        return run(first, jaxpr.invars[:count], shared, jax.tree.leaves(early))

    def finish(prepared: list, late: Any) -> Array:
        inputs = [*shared, *jaxpr.invars[count:]]
        return run(second, inputs, jaxpr.outvars, [*prepared, *jax.tree.leaves(late)])[0]

    return prepare, finish


def _variables(atoms: Any) -> list:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
