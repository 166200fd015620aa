"""Many draws of a fit's unknowns, for passes that need only a chunk of them at a time."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_natgrad.posterior.chunks import chunks
from numpyro_natgrad.posterior.fitted import Fitted
from numpyro_natgrad.posterior.keys import DRAWS, as_keys, key_data
from numpyro_natgrad.posterior.sites import Variable, is_unknown, variables
from numpyro_natgrad.startup.site_checks import is_latent

# A sample of up to this many values is kept, which spares later passes the model's rows.
MOST_KEPT = 2**22


class Chunk(NamedTuple):
    log_densities: tuple[Any, Any]
    latents: dict[str, Variable]
    derived: dict[str, Variable]


class Sample:
    """`count` of `fitted.draw(..., root)`. Each pass over it gives the same chunks."""

    def __init__(
        self, fitted: Fitted, key: Array, count: int, root: np.ndarray | None = None
    ) -> None:
        self.keys = key_data(key, DRAWS, count)
        self._arguments = fitted, root
        self._kept: list[Chunk] = []

    @cached_property
    def first(self) -> dict[str, Variable]:
        """A few draws of each latent site."""
        return next(iter(self)).latents

    @property
    def dim(self) -> int:
        return sum(site.value[0].size for site in self.first.values())

    def __iter__(self) -> Iterator[Chunk]:
        if self._kept:
            yield from self._kept
            return
        kept = []
        for chunk in chunks(_draw, self.keys, *self._arguments):
            if len(self.keys) * sum(x[0].size for x in jax.tree.leaves(chunk)) <= MOST_KEPT:
                kept.append(chunk)
            yield chunk
        self._kept = kept


def _draw(key: Array, fitted: Fitted, root: Array | None) -> Chunk:
    trace, log_p, log_q = fitted.draw(as_keys(key), root)
    derived = variables(trace, lambda site: is_unknown(site) and not is_latent(site))
    return Chunk((log_p, log_q), variables(trace, is_latent), derived)
