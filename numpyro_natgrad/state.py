"""What a fit carries from step to step."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array

from numpyro_natgrad.core.iteration import Fit
from numpyro_natgrad.reading import Following
from numpyro_natgrad.subsampling import Anchor


@jax.tree_util.register_static
@dataclass(frozen=True)
class Roles:
    """Which parameters take natural steps, and why each other one does not."""

    natural: tuple[str, ...]
    optax: tuple[tuple[str, str], ...]
    following: Following | None = None  # for the dual method


class NatGradState(NamedTuple):
    """A pytree of arrays that holds all of a fit, so that a fresh `NatGradSVI` can resume it."""

    params: dict[str, Any]  # derived from `fit`, which takes the guide and so cannot be done later
    fit: Fit
    mutable_state: Any
    rng_key: Array
    anchor: Anchor | None
    roles: Roles
    history: Array  # of the steps that `run` took

    @property
    def optim_state(self) -> Any:
        return self.fit.optim_state
