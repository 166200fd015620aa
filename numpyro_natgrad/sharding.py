"""Lay arrays out over a mesh of devices. XLA's partitioner adds all communication.

Outside `jit`, `split_rows` the data and `replicated` the rest. Inside, `joined` gives the data
back, and results are `replicated`. `local` fetches them. A mesh of None stands for one device.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.custom_batching import custom_vmap
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from numpyro_natgrad.compiling import is_transformed

Tree = TypeVar("Tree")

# An array this many times shorter than the longest is more likely to hold a value for each
# column or group than for each row, and every device needs all of those.
SHORTER = 4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Rows:
    """An array split by rows. Outside `jit`, JAX needs equal shares, so it may be padded."""

    padded: Array
    count: int = field(metadata={"static": True})
    sharding: NamedSharding = field(metadata={"static": True})


def as_mesh(mesh: Mesh | None) -> Mesh | None:
    """A user's mesh, in the form that the other functions take."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(
            "mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), "
            f"('rows',)), or None; got {type(mesh).__name__}."
        )
    return None if mesh is None else _automatic(mesh)


def scope(mesh: Mesh | None) -> AbstractContextManager:
    """Set aside a mesh from `jax.set_mesh`, whose explicit axes would get into every type."""
    if mesh is None or jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    if is_transformed():
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return jax.set_mesh(None)


def untyped(mesh: Mesh, array: Array) -> Array:
    """The same array with no sharding in its type, which models are not written to expect."""
    sharding = jax.typeof(array).sharding
    if AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    own = mesh if isinstance(array, Tracer) else _automatic(cast(Any, array.sharding).mesh)
    return _on_bits(lambda x: jax.device_put(x, NamedSharding(own, sharding.spec)), array)


def split_rows(data: Tree, mesh: Mesh | None) -> Tree:
    """`data` with each long array as `Rows`, spread by its first axis over the whole mesh."""
    if mesh is None:
        return data
    fewest = max(mesh.size, _longest(data) / SHORTER)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def split(array: Any) -> Any:
        if not np.ndim(array) or len(array) < fewest:
            return replicated(array, mesh)
        return Rows(array if is_transformed() else _placed(array, sharding), len(array), sharding)

    return jax.tree.map(split, data)


def has_rows(data: Any, mesh: Mesh) -> bool:
    """Whether `split_rows` splits any of `data`."""
    return _longest(data) >= mesh.size


def joined(tree: Tree) -> Tree:
    """Inside `jit`, the arrays that `split_rows` was given. Each device keeps to its share."""

    def join(x: Any) -> Any:
        if not _is_rows(x):
            return x
        return jax.lax.with_sharding_constraint(x.padded[: x.count], x.sharding)

    return jax.tree.map(join, tree, is_leaf=_is_rows)


def replicated(tree: Tree, mesh: Mesh | None) -> Tree:
    """`tree` with all of each array on every device. It must be the same in every process."""
    if mesh is None:
        return tree
    sharding = NamedSharding(mesh, PartitionSpec())
    if is_transformed():
        return jax.lax.with_sharding_constraint(tree, sharding)
    return jax.tree.map(lambda x: _placed(x, sharding), tree)


def local(tree: Tree, mesh: Mesh | None) -> Tree:
    """`tree` with its spread arrays as ordinary ones. Every process must ask at the same time."""

    def fetch(x: Array) -> Array:
        return jax.device_put(np.asarray(x if x.is_fully_replicated else replicated(x, mesh)))

    if mesh is None or is_transformed():
        return tree
    return jax.tree.map(lambda x: _on_bits(fetch, x) if _is_spread(x) else x, tree)


def shares(array: Any) -> int:
    """Inside `jit`, the number of devices that `array` may be spread over."""
    return max(jax.typeof(array).sharding.mesh.size, 1)


def by_share(array: Array, count: int) -> Array:
    """`array` with a new first axis of `count` devices, each with its own rows, padded."""
    return _padded(array, -len(array) % count, jnp).reshape(count, -1, *array.shape[1:])


def over_draws(mesh: Mesh) -> Callable[[Array], Array]:
    """The identity, which under `vmap` spreads the mapped axis over the mesh."""
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    mark = custom_vmap(lambda x: x)
    mark.def_vmap(lambda _, mapped, x: (jax.lax.with_sharding_constraint(x, sharding), mapped[0]))
    # `custom_vmap` has no reverse mode, so tangents go around it.
    differentiable = jax.custom_jvp(lambda x: mark(x))
    differentiable.defjvp(lambda x, tangent: (differentiable(x[0]), tangent[0]))
    return differentiable


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _longest(data: Any) -> int:
    return max((len(x) for x in jax.tree.leaves(data) if np.ndim(x)), default=0)


def _is_rows(node: Any) -> bool:
    return isinstance(node, Rows)


def _is_spread(x: Any) -> bool:
    return isinstance(x, Array) and isinstance(x.sharding, NamedSharding)


def _on_bits(fn: Callable[[Array], Array], array: Array) -> Array:
    """`fn(array)`, also for a random key, which JAX cannot move between processes as it is."""
    if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return fn(array)
    return jax.random.wrap_key_data(fn(jax.random.key_data(array)), impl=jax.random.key_impl(array))


def _placed(array: Any, sharding: NamedSharding) -> Any:
    """`array` with this sharding. A Python number stays one, and so keeps its weak type."""
    if isinstance(array, int | float) or (_is_spread(array) and array.sharding == sharding):
        return array
    return _on_bits(partial(_place, sharding), array)


def _place(sharding: NamedSharding, array: Any) -> Array:
    """Rows that do not divide evenly are padded with zeros."""
    padding = -len(array) % sharding.num_devices if sharding.spec else 0
    if _is_spread(array) and not padding:
        return jax.device_put(array, sharding)
    if _is_spread(array):
        return jax.jit(_padded, static_argnums=(1, 2), out_shardings=sharding)(array, padding, jnp)
    # Unlike `device_put`, this reads only the process's own shares, and sends them nowhere else.
    whole = np.asarray(array)
    if not sharding.spec:
        return jax.make_array_from_callback(whole.shape, sharding, lambda _: whole)
    shape = len(whole) + padding, *whole.shape[1:]
    share = shape[0] // sharding.num_devices
    return jax.make_array_from_callback(
        shape, sharding, lambda index: _padded(whole[index], share - len(whole[index]), np)
    )


def _padded(array: Any, rows: int, library: ModuleType) -> Any:
    return library.pad(array, [(0, rows)] + [(0, 0)] * (array.ndim - 1)) if rows else array
