"""Run a function that leaves its results in objects as one compiled program."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jax.core import Tracer, eval_jaxpr

from numpyro_natgrad.compiling import RUN_ONCE, Jitted
from numpyro_natgrad.startup.captures import SCALARS

_OPAQUE = (*SCALARS, np.ndarray, jax.Array, ModuleType, type)


def compiled(fn: Callable[..., Any], *like: Any) -> Callable[..., Any]:
    """`jit(fn)` for a few calls on arguments like these. It is traced at once."""
    program, shapes = jax.make_jaxpr(fn, return_shape=True)(*like)
    # Data that `fn` closes over go in as arguments: as constants they are slow to compile.
    run = partial(Jitted(partial(eval_jaxpr, program.jaxpr), RUN_ONCE), program.consts)
    return lambda *args: jax.tree.unflatten(jax.tree.structure(shapes), run(*jax.tree.leaves(args)))


def run_compiled(fn: Callable[[], Any], holders: Any) -> Any:
    """Return `jit(fn)()`, and give each tracer that `fn` leaves in `holders` its value."""
    left: list[Tracer] = []

    def note(tracer: Tracer) -> Tracer:
        left.append(tracer)
        return tracer

    def traced() -> Any:
        result = fn()
        _replace_tracers(holders, note, {})
        return result, left

    result, values = compiled(traced)()
    value_of = dict(zip(map(id, left), values, strict=True))
    _replace_tracers(holders, lambda tracer: value_of[id(tracer)], {})
    return result


def _replace_tracers(
    node: Any, replace: Callable[[Tracer], Any], seen: dict[int, tuple[Any, Any]]
) -> Any:
    """Works in place, so that whatever holds no tracer keeps its identity and is not touched."""
    if id(node) in seen:
        return seen[id(node)][1]
    if isinstance(node, _OPAQUE) and not isinstance(node, Tracer):
        return node
    seen[id(node)] = node, node
    visit = partial(_replace_tracers, replace=replace, seen=seen)
    result = node
    if isinstance(node, Tracer):
        result = replace(node)
    elif isinstance(node, tuple):
        items = [visit(item) for item in node]
        if any(new is not old for new, old in zip(items, node, strict=True)):
            result = getattr(node, "_make", type(node))(items)
    elif isinstance(node, (dict, list)):
        for key, old in list(node.items() if isinstance(node, dict) else enumerate(node)):
            if (new := visit(old)) is not old:
                node[key] = new
    elif isinstance(node, partial):
        args, _, _ = visit((node.args, node.func, node.keywords))
        if args is not node.args:
            node.__setstate__((node.func, args, node.keywords, vars(node)))  # type: ignore[attr-defined]
    elif isinstance(node, FunctionType):
        visit(node.__kwdefaults__)
        for cell in node.__closure__ or ():
            with suppress(ValueError):  # The variable is not assigned yet.
                cell.cell_contents = visit(cell.cell_contents)
    else:
        visit(getattr(node, "__dict__", None))
    seen[id(node)] = node, result
    return result
