"""What a model or guide reads besides its arguments, and so is baked into a compiled program."""

import dis
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpyro.infer.autoguide import AutoGuide, AutoGuideList
from numpyro.primitives import Messenger

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.number, np.bool_)

# This many entries of a captured array reveal `y[:] = ...` at a cost that does not grow with it.
_ENTRIES_SAMPLED = 32


class Identity:
    """Compares by identity, and keeps its object alive so that the id is never reused."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.value is other.value


def scalar_key(value: Any) -> tuple[Any, Any]:
    """Tells 1 from 1.0 and True, and makes NaN equal to itself."""
    return type(value), (value if value == value else "nan")


def captured(fn: Any) -> Hashable:
    """A fingerprint that changes when a global or closure variable that `fn` reads is rebound."""
    return tuple(map(_fingerprint, reachable(fn)))


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, SCALARS):
        return scalar_key(value)
    if isinstance(value, np.ndarray):
        return Identity(value), value.flat[:: value.size // _ENTRIES_SAMPLED + 1].tobytes()
    if _is_table(value):
        sample = value.iloc[:: len(value) // _ENTRIES_SAMPLED + 1].to_numpy()
        return Identity(value), str(sample.tolist())
    return Identity(value)


def reachable(fn: Any) -> list[Any]:
    """`fn` and what it refers to, through wrappers and the helper functions of its own module."""
    found = [fn]
    expanded = set()
    for value in found:
        if not isinstance(value, (*SCALARS, ModuleType, type)) and id(value) not in expanded:
            expanded.add(id(value))
            found.extend(_referents(value, expanded))
    return found


def _referents(value: Any, expanded: set[int]) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        global_names, cell_positions = _variables_read(value.__code__)
        for name in global_names:
            referent = value.__globals__.get(name)
            if isinstance(referent, FunctionType) and referent.__globals__ is not value.__globals__:
                expanded.add(id(referent))  # Do not wander into libraries.
            yield referent
        for position in cell_positions:
            with suppress(ValueError):  # The variable is not assigned yet.
                yield value.__closure__[position].cell_contents  # type: ignore[index]
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, Messenger):
        yield from (value.fn, getattr(value, "data", None))
    elif isinstance(value, AutoGuide):
        yield from (value.model, value.create_plates)
        if isinstance(value, AutoGuideList):
            yield from value
    else:
        # No integers or lists: a counter or a log that the model itself updates is not data.
        members = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        for member in () if _is_table(value) else members.values():
            if hasattr(type(member), "shape") or isinstance(member, (float, str, bool, dict)):
                yield member


def _is_table(value: Any) -> bool:
    return hasattr(type(value), "iloc")


@lru_cache(maxsize=1024)
def _variables_read(code: CodeType) -> tuple[list[str], list[int]]:
    """The globals (by name) and closure cells (by position) that `code` reads and never sets."""
    uses = {(step.opname, step.argval) for step in _instructions(code) if step.argval is not None}
    assigned = {name for op, name in uses if op in ("STORE_GLOBAL", "STORE_DEREF")}
    global_names = {name for op, name in uses if op == "LOAD_GLOBAL"} - assigned
    cell_positions = [i for i, name in enumerate(code.co_freevars) if name not in assigned]
    return sorted(global_names), cell_positions


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
