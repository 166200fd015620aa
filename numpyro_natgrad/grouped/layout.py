"""Which latent sites are the groups', and where each lies in the guide's arrays."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_natgrad.startup.site_checks import MAX_DENSE_DIM, StartError

Shape = tuple[int, ...]

# Of a group's latent and a global: as many as the largest dense guide has.
MAX_PAIRS = MAX_DENSE_DIM**2


@dataclass(frozen=True)
class Layout:
    """The globals make one flat vector. The other sites make a matrix with a row for each group."""

    shapes: Mapping[str, Shape]  # of every latent site, unconstrained, in one batch
    axes: Mapping[str, int]  # the axis of groups, for each site that has one
    size: int = 0  # the number of groups
    plate: str | None = None  # the groups' plate, if it subsamples
    following: tuple[str, ...] = ()  # the groups' sites whose Gaussian priors are followed

    @property
    def globals(self) -> tuple[str, ...]:
        return tuple(name for name in self.shapes if name not in self.axes)

    def check_size(self) -> None:
        dim = sum(math.prod(self.shapes[name]) for name in self.globals)
        width = sum(math.prod(np.delete(self.shapes[n], axis)) for n, axis in self.axes.items())
        if self.size * width * dim > MAX_PAIRS:
            raise StartError(
                f"AutoHierarchicalNormal would tie each of {self.size * width:,} group latents to "
                f"each of {dim:,} globals, and the limit is {MAX_PAIRS:,} pairs. Use AutoNormal or "
                "AutoLowRankMultivariateNormal, whose memory is linear in the dimension."
            )

    def flatten(self, points: Mapping[str, Array]) -> Array:
        return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(points[name]) for name in self.globals)])

    def unflatten(self, flat: Array) -> dict[str, Array]:
        shapes = {name: self.shapes[name] for name in self.globals}
        return _split(flat, shapes)

    def to_rows(self, points: Mapping[str, Array]) -> Array:
        moved = [jnp.moveaxis(points[name], axis, 0) for name, axis in self.axes.items()]
        return jnp.concatenate([part.reshape(len(part), -1) for part in moved], -1)

    def from_rows(self, rows: Array) -> dict[str, Array]:
        shapes = {n: tuple(np.delete(self.shapes[n], axis)) for n, axis in self.axes.items()}
        return {n: jnp.moveaxis(x, 0, self.axes[n]) for n, x in _split(rows, shapes).items()}


def _split(flat: Array, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()], dtype=int)
    parts = zip(shapes.items(), jnp.split(flat, ends, -1), strict=False)  # the last part is spare
    return {name: part.reshape((*flat.shape[:-1], *shape)) for (name, shape), part in parts}
