"""A model's arguments as a pytree: arrays are traced, and the rest is compared by content."""

import hashlib
import io
import operator
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, Self

import jax
import numpy as np
from jax.core import Tracer

from numpyro_natgrad.startup.captures import SCALARS, Identity, captured, scalar_key

_NUMERIC_KINDS = "biufc"


@dataclass(frozen=True)
class _Layout:
    """All of a value but its leaves, and how to put them back."""

    key: Hashable
    build: Callable[[Iterator[Any]], Any] = field(compare=False)
    converted: bool = field(default=False, compare=False)


_LEAF = _Layout("leaf", next)
_CONVERTED_LEAF = _Layout("leaf", next, converted=True)


@jax.tree_util.register_pytree_node_class
class Inputs:
    """The `(args, kwargs)` of a model, in a form that can be passed to a jitted function."""

    def __init__(self, layout: _Layout, leaves: Sequence[Any]) -> None:
        self._layout = layout
        self._leaves = leaves

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        """Trace all that can be, so that one program serves all data of the same shapes."""
        leaves: list[Any] = []
        return cls(_dissect((tuple(args), dict(kwargs)), _as_array, leaves), leaves)

    @classmethod
    def constant(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        """Hand the model the caller's own objects, at the price of a program per data set."""
        leaves: list[Any] = []
        return cls(_dissect((tuple(args), dict(kwargs)), _as_tracer, leaves), leaves)

    @cached_property
    def _call(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return self._layout.build(iter(self._leaves))

    @property
    def args(self) -> tuple[Any, ...]:
        return self._call[0]

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call[1]

    @property
    def signature(self) -> Hashable:
        """Equal for two inputs when one compiled program serves both."""
        return self._layout.key, tuple(map(jax.typeof, self._leaves))

    @property
    def converted(self) -> bool:
        """Whether a list or Series became an array, which changes what `+` or `.std()` means."""
        return self._layout.converted

    def tree_flatten(self) -> tuple[Sequence[Any], _Layout]:
        return self._leaves, self._layout

    @classmethod
    def tree_unflatten(cls, layout: _Layout, leaves: Sequence[Any]) -> Self:
        return cls(layout, leaves)


def is_numeric_list(value: Any) -> bool:
    """Whether `value` is a non-empty list of numbers, or a rectangular nest of such lists."""
    if type(value) is not list or not value:
        return False
    if type(value[0]) is list:
        return all(map(is_numeric_list, value)) and len(set(map(np.shape, value))) == 1
    return all(issubclass(kind, (int, float, np.number, np.bool_)) for kind in {*map(type, value)})


def map_arrays(fn: Callable[[jax.Array], Any], value: Any) -> Any:
    """`value` with `fn` applied to its JAX arrays. Whatever `fn` leaves keeps its identity."""
    if isinstance(value, jax.Array):
        return fn(value)
    if (node := _open(value)) is None:
        return value
    _, children, close = node
    mapped = [map_arrays(fn, child) for child in children]
    return value if all(map(operator.is_, mapped, children)) else close(mapped)


def _as_tracer(value: Any) -> Any:
    return value if isinstance(value, Tracer) else None


def _as_array(value: Any) -> Any:
    if isinstance(value, (jax.Array, float, np.floating)):
        return value
    is_series = hasattr(type(value), "to_numpy") and getattr(value, "ndim", None) == 1
    if type(value) is np.ndarray or is_series or is_numeric_list(value):
        array = np.asarray(value)
        if array.dtype.kind in _NUMERIC_KINDS and array.dtype.isnative:
            return array
    return None


def _dissect(value: Any, as_leaf: Callable[[Any], Any], leaves: list[Any]) -> _Layout:
    """Append the leaves of `value` to `leaves`, and return the rest."""
    if (leaf := as_leaf(value)) is not None:
        leaves.append(leaf)
        return _LEAF if leaf is value else _CONVERTED_LEAF
    if (node := _open(value)) is None:
        return _Layout(_content(value), lambda _: value)
    kind, children, close = node
    leaves_before = len(leaves)
    parts = [_dissect(child, as_leaf, leaves) for child in children]
    key = kind, tuple(part.key for part in parts)
    if len(leaves) == leaves_before:
        return _Layout(key, lambda _: value)
    converted = any(part.converted for part in parts)
    return _Layout(key, lambda new: close([part.build(new) for part in parts]), converted)


def _open(value: Any) -> tuple[Any, Any, Callable[[list[Any]], Any]] | None:
    """A container's kind, its children and its constructor; None for anything else."""
    if isinstance(value, SCALARS) or is_numeric_list(value):
        return None
    if type(value) in (tuple, list):
        return type(value), value, type(value)
    if type(value) is dict:
        # JAX would sort the keys, and a model that loops over them would change its meaning.
        names = tuple(value)
        return names, value.values(), lambda items: dict(zip(names, items, strict=True))
    children, structure = jax.tree.flatten(value, is_leaf=lambda child: child is not value)
    if len(children) == 1 and children[0] is value:
        return None
    return structure, children, partial(jax.tree.unflatten, structure)


def _content(value: Any) -> Hashable:
    if isinstance(value, SCALARS):
        return scalar_key(value)
    if isinstance(value, (FunctionType, MethodType)):
        return captured(value)
    if isinstance(value, jax.Array) and len(value.devices()) > 1:
        return Identity(value)  # It cannot change, and reading it would gather it.
    if isinstance(value, jax.Array) and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended):
        return jax.typeof(value), _content(np.asarray(value))
    if type(value) is np.ndarray and value.dtype.kind in _NUMERIC_KINDS:
        return value.shape, value.dtype, _digest(np.ascontiguousarray(value).data)
    try:
        stream = io.BytesIO()
        pickler = _ContentPickler(stream)
        pickler.dump(value)
        return _digest(stream.getbuffer()), tuple(pickler.by_reference)
    except Exception:  # It holds a lock, an open file or the like.
        return Identity(value), captured(value)


def _digest(buffer: memoryview) -> bytes:
    return hashlib.sha1(buffer, usedforsecurity=False).digest()


class _ContentPickler(pickle.Pickler):
    """Writes an object's state, and sets aside the code in it, which may not be picklable."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.by_reference: list[Identity] = []

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, (FunctionType, ModuleType, type)):
            self.by_reference.append(Identity(value))
            return len(self.by_reference)
        return None
