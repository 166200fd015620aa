"""Minibatches that every draw of a step shares, and a control variate against their noise."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.primitives import Messenger

from numpyro_natgrad.core.estimators import differentiate
from numpyro_natgrad.trees import dot


class Plate(NamedTuple):
    name: str
    size: int
    batch: int

    def draw(self, key: Array) -> Array:
        """One row from each of `batch` strata, in time that does not grow with `size`."""
        edges = np.linspace(0, self.size, self.batch + 1).astype(int)
        # The random rotation gives each row the same chance, though the strata's sizes differ.
        bounds = np.append(np.diff(edges), self.size)
        key = jax.random.fold_in(key, zlib.crc32(self.name.encode()) >> 1)
        draws = jax.random.randint(key, bounds.shape, 0, bounds)
        return (edges[:-1] + draws[:-1] + draws[-1]) % self.size


class FindPlates(Messenger):
    """Lists the plates that subsample at random."""

    def __init__(self) -> None:
        super().__init__()
        self.plates: dict[str, Plate] = {}

    def postprocess_message(self, site: dict[str, Any]) -> None:
        if site["type"] == "plate" and site["kwargs"]["rng_key"] is not None:
            self.plates.setdefault(site["name"], Plate(site["name"], *site["args"]))


class WithRows(Messenger):
    def __init__(self, fn: Callable[..., Any], rows: Mapping[str, Array]) -> None:
        super().__init__(fn)
        self.rows = rows

    def process_message(self, site: dict[str, Any]) -> None:
        if site["type"] == "plate" and site["value"] is None and site["name"] in self.rows:
            site["value"] = self.rows[site["name"]]


# The energy of a point, which is a flat draw and the other parameters, on the given rows.
RowEnergy = Callable[[Any, Mapping[str, Array]], Array]


class Anchor(NamedTuple):
    """A point where the energy and its gradient are known on all the data.

    A batch's error there, which a single extra gradient reveals, is nearly its error at every
    point nearby (Johnson and Zhang 2013). Taking it out leaves noise that vanishes with the
    distance to the anchor, where a plain average would need many passes over the data.
    """

    point: Any
    energy: Array
    gradient: Any
    is_set: Array
    is_current: Array  # whether `energy` and `gradient` come from the data now in use

    @classmethod
    def unset(cls, point: Any) -> "Anchor":
        return cls(point, jnp.zeros(()), point, jnp.array(False), jnp.array(False))

    @classmethod
    def at(cls, point: Any, energy: RowEnergy, plate: Plate, forward: bool) -> "Anchor":
        """Make one pass over the data, a batch at a time."""
        count = -(-plate.size // plate.batch)
        # The last batch is filled up with row 0. A further batch, all row 0, takes that out again.
        weights = np.append(np.ones(count), plate.size / plate.batch - count) * plate.batch

        def add(total: Any, chunk: tuple[Array, Array]) -> tuple[Any, None]:
            rows, weight = chunk[0] * plate.batch + jnp.arange(plate.batch), chunk[1] / plate.size
            batch = {plate.name: jnp.where(rows < plate.size, rows, 0)}
            part = differentiate(lambda x: energy(x, batch), forward)(point)
            return jax.tree.map(lambda a, b: (a + weight * b).astype(a.dtype), total, part), None

        zero = jnp.zeros(()), jax.tree.map(jnp.zeros_like, point)
        total, _ = jax.lax.scan(add, zero, (jnp.arange(count + 1), jnp.asarray(weights, float)))
        return cls(point, total[0], total[1], jnp.array(True), jnp.array(True))

    def correction(
        self, energy: RowEnergy, rows: Mapping[str, Array], forward: bool
    ) -> Callable[[Any], Array]:
        """What to add to the energy of any point on these rows. Its mean over batches is 0."""
        on_batch = differentiate(lambda x: energy(x, rows), forward)(self.point)
        offset, slope = jax.tree.map(
            lambda full, part: jnp.where(self.is_set, full - part, 0),
            (self.energy, self.gradient),
            on_batch,
        )
        return lambda point: offset + dot(slope, jax.tree.map(jnp.subtract, point, self.point))
