"""Split a function in two, so that what only its first argument decides is computed once."""

import operator
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import Literal


def staged(
    fn: Callable[[Any, Any], Array], early: Any, late: Any
) -> tuple[Callable[[Any], list], Callable[[list, Any], Array]]:
    """`prepare` and `finish`, with `finish(prepare(a), b) == fn(a, b)` for arguments like these.

    XLA would repeat the first stage inside every loop and branch that calls `fn`. At `early`
    itself that stage is computed once, here, and a derivative there shares it.
    """
    graph = jax.make_jaxpr(fn)(early, late)
    jaxpr, start = graph.jaxpr, jax.tree.leaves(early)
    early_inputs, late_inputs = jaxpr.invars[: len(start)], jaxpr.invars[len(start) :]
    moving, waiting = set(early_inputs), set(late_inputs)
    first, second = [], []
    for equation in jaxpr.eqns:
        if equation.effects or waiting.intersection(_variables(equation.invars)):
            waiting.update(equation.outvars)
            second.append(equation)
        else:
            first.append(equation)
            if moving.intersection(_variables(equation.invars)):
                moving.update(equation.outvars)
    used = [*(var for equation in second for var in equation.invars), *jaxpr.outvars]
    waiting.update(jaxpr.constvars)
    shared = [var for var in dict.fromkeys(_variables(used)) if var not in waiting]
    varying = [var for var in shared if var in moving]

    def run(equations: list, inputs: list, outputs: list, values: list) -> list:
        part = jaxpr.replace(
            eqns=equations,
            invars=inputs,
            outvars=outputs,
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        return jax.core.eval_jaxpr(part, graph.consts, *values)

    known = dict(zip(shared, run(first, early_inputs, shared, start), strict=True))
    vary = _known_at(
        lambda values: run(first, early_inputs, varying, values), start, [known[v] for v in varying]
    )

    def prepare(early: Any) -> list:
        return list(
            (known | dict(zip(varying, vary(jax.tree.leaves(early)), strict=True))).values()
        )

    def finish(prepared: list, late: Any) -> Array:
        values = [*prepared, *jax.tree.leaves(late)]
        return run(second, [*shared, *late_inputs], jaxpr.outvars, values)[0]

    return prepare, finish


def _known_at(fn: Callable[[list], list], start: list, known: list) -> Callable[[list], list]:
    """`fn`, which gives `known` for the very arrays in `start`. XLA does not spot the repeat."""

    def is_start(values: list) -> bool:
        return all(map(operator.is_, values, start))

    def derivative(primals: tuple[list], tangents: tuple[list]) -> tuple[list, list]:
        values, changes = jax.jvp(fn, primals, tangents)
        return known if is_start(*primals) else values, changes

    sharing = jax.custom_jvp(fn)
    sharing.defjvp(derivative)
    return lambda values: known if is_start(values) else sharing(values)


def _variables(atoms: Any) -> list:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
