"""A guide's Gaussian sites as blocks: read them, write them, and pin their draws."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers, validation_enabled

from numpyro_natgrad.geometry import Block, Sites
from numpyro_natgrad.reading.forms import Form
from numpyro_natgrad.reading.groups import SitesForm
from numpyro_natgrad.reading.pinning import Pin, row_weights
from numpyro_natgrad.reading.terms import Term


class Rows(NamedTuple):
    """A block's part in one batch."""

    # Its rows, in the order that the site uses them; None for all.
    index: Array | None  # type: ignore[assignment]  # hides tuple.index
    weight: Array | float  # scale × mask for each of those rows; 1.0 if there is neither


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    row_shape: tuple[int, ...]


def row_index(layout: Sequence[int], plates: Sequence[tuple[int, str]], indices: Mapping) -> Any:
    """The flat rows of `layout` that the plates' indices select, in NumPy or JAX as they are."""
    chosen = {axis: indices[plate] for axis, plate in plates}
    index = np.zeros(1, int)
    for axis, size in enumerate(layout):
        if size > 1:
            along_axis = chosen[axis] if axis in chosen else np.arange(size)
            index = (index[:, None] * size + along_axis).ravel()
    return index


@dataclass(frozen=True)
class BoundSite:
    name: str
    form: Form
    parameters: tuple[Parameter, ...]  # in the order that `form` takes them
    layout: tuple[int, ...]  # the axes that the rows are flattened from, at full size
    plates: tuple[tuple[int, str], ...]  # (axis, plate) for each subsampled axis
    weighted: bool
    term: Term | None = None  # if the model integrates over the site by itself

    @property
    def rows(self) -> int:
        return math.prod(self.layout)

    def read(self, params: Mapping[str, Any]) -> Block:
        arrays = (
            jnp.asarray(params[p.name], float).reshape(self.rows, *p.row_shape)
            for p in self.parameters
        )
        return self.form.read(*arrays)

    def write(self, block: Any) -> dict[str, Array]:
        return {
            p.name: value.reshape(p.shape).astype(p.dtype)
            for p, value in zip(self.parameters, self.form.write(block), strict=True)
        }


@dataclass(frozen=True)
class Binding:
    """Maps constrained parameters to Gaussian blocks and back. Hashable; holds no arrays."""

    groups: tuple[tuple[BoundSite, ...], ...]  # the sites of each block
    reasons: dict[str, str] = field(hash=False)  # why each other parameter goes to Optax

    @property
    def natural(self) -> tuple[str, ...]:
        return tuple(p.name for group in self.groups for site in group for p in site.parameters)

    @property
    def local(self) -> tuple[bool, ...]:
        """Whether each block is subsampled."""
        return tuple(bool(group[0].plates) for group in self.groups)

    @property
    def is_grouped(self) -> bool:
        """Whether the blocks are a grouped guide's globals and sites."""
        return any(isinstance(group[0].form, SitesForm) for group in self.groups)

    @property
    def terms(self) -> dict[int, tuple[str, Term]]:
        """The blocks that the model integrates over, by index, each with its site's name."""
        sites = (group[0] for group in self.groups)
        return {i: (site.name, site.term) for i, site in enumerate(sites) if site.term}

    @property
    def sites(self) -> tuple[tuple[tuple[str, int], ...], ...]:
        """Each block's sites, with their numbers of rows."""
        return tuple(tuple((site.name, site.rows) for site in group) for group in self.groups)

    def read(self, params: Mapping[str, Any]) -> tuple[Block, ...]:
        """The blocks, at full size."""
        blocks = tuple(
            jax.tree.map(lambda *parts: jnp.concatenate(parts), *(s.read(params) for s in group))
            for group in self.groups
        )
        return _tilted_about_mean(blocks, -1)

    def write(self, blocks: Sequence[Block]) -> dict[str, Array]:
        """The parameters that `read` turns into `blocks`."""
        params: dict[str, Array] = {}
        for group, block in zip(self.groups, _tilted_about_mean(blocks, 1), strict=True):
            parts = zip(*(_split(array, group) for array in block), strict=True)
            for site, arrays in zip(group, parts, strict=True):
                params |= site.write(type(block)(*arrays))
        return params

    @validation_enabled(False)  # weights are read at a stand-in draw, which need not be valid
    def batch(
        self, guide: Callable, params: Mapping[str, Any], args: tuple, kwargs: dict
    ) -> tuple[Rows, ...]:
        """Each block's rows and weights in the batch that the seeded `guide` takes."""
        trace = {}
        if any(site.weighted for group in self.groups for site in group):  # plates scale too
            # The guide's own seed comes first; this one serves sites that it leaves without.
            guide = handlers.seed(handlers.substitute(guide, data=params), rng_seed=0)
            trace = handlers.trace(guide).get_trace(*args, **kwargs)
        return tuple(_rows(group, trace) for group in self.groups)

    def pin(self, guide: Callable, draws: Sequence[Array]) -> Callable:
        """`guide` with each bound Gaussian drawing its part of `draws`, at log density 0."""
        by_site = {
            site.name: draw
            for group, block_draw in zip(self.groups, draws, strict=True)
            for site, draw in zip(group, _split(block_draw, group), strict=True)
        }
        return Pin(guide, by_site)


def _tilted_about_mean(blocks: Sequence[Block], sign: int) -> tuple[Block, ...]:
    """A guide measures its groups' globals from their mean. A block must not move with that."""
    return tuple(
        block.measured_from(sign * blocks[0].mean[0]) if isinstance(block, Sites) else block
        for block in blocks
    )


def _split(array: Array, group: Sequence[BoundSite]) -> list[Array]:
    if len(group) == 1:
        return [array]
    return jnp.split(array, np.cumsum([site.rows for site in group[:-1]]))


def _rows(group: Sequence[BoundSite], trace: Mapping[str, Any]) -> Rows:
    if not any(site.weighted for site in group):
        return Rows(None, 1.0)
    weights = [row_weights(trace[s.name]) if s.weighted else jnp.ones(s.rows) for s in group]
    site = group[0]  # a subsampled site has a block to itself
    indices = {plate: trace[plate]["value"] for _, plate in site.plates}
    index = jnp.asarray(row_index(site.layout, site.plates, indices)) if indices else None
    return Rows(index, jnp.concatenate(weights))
