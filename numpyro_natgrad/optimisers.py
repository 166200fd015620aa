"""The user's `optim` and `natgrad_lr`, in the form that an iteration takes them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro.infer import SVI

from numpyro_natgrad.core.default_optimiser import self_tuning

Schedule = Callable[[Array], Array]

# Enough updates for a warm-up from zero to show that it moves.
TRIAL_UPDATES = 3


def as_numpyro_optimiser(optim: Any) -> Any:
    """Anything that `SVI` accepts, wrapped as `SVI` wraps it."""
    return SVI(None, None, self_tuning() if optim is None else optim, None).optim


@dataclass(frozen=True)
class WithPlaceholders:
    """Shows an optimiser every parameter's name, since it may label them, at no cost in memory."""

    optim: Any
    placeholders: Mapping[str, Any]

    @classmethod
    def of(cls, optim: Any, natural: Mapping[str, Any]) -> "WithPlaceholders":
        return cls(optim, _tiny(natural, 0.0))

    def init(self, params: dict[str, Any]) -> Any:
        return self.optim.init(params | self.placeholders)

    def update(self, gradient: dict[str, Any], state: Any, value: Array) -> Any:
        return self.optim.update(gradient | self.placeholders, state, value=value)

    def get_params(self, state: Any) -> dict[str, Any]:
        params = self.optim.get_params(state)
        return {name: value for name, value in params.items() if name not in self.placeholders}


def _tiny(params: Mapping[str, Any], value: float) -> dict[str, Any]:
    return jax.tree.map(lambda x: np.full((1,) * x.ndim, value, x.dtype), dict(params))


def frozen_parameters(optim: Any, params: Mapping[str, Any]) -> list[str]:
    """The parameters that `optim` singles out to leave as they are, while it moves others."""
    start = _tiny(params, 0.0)

    @jax.jit
    def trial(gradient: dict[str, Any]) -> dict[str, Any]:
        state = optim.init(start)
        for _ in range(TRIAL_UPDATES):
            state = optim.update(gradient, state, value=jnp.ones(()))
        return optim.get_params(state)

    with jax.core.eval_context():
        ended = jax.device_get(trial(_tiny(params, 1.0)))
    still = [name for name, value in ended.items() if not any(map(np.any, jax.tree.leaves(value)))]
    return still if len(still) < len(params) else []


def as_schedule(natgrad_lr: float | Schedule | None) -> Schedule | None:
    if natgrad_lr is None or callable(natgrad_lr):
        return natgrad_lr
    size = float(natgrad_lr)
    if not 0 < size <= 1:
        raise ValueError(
            f"natgrad_lr must be above 0 and at most 1, or None for the automatic step size; "
            f"got {natgrad_lr}. A step of 1 already goes all the way on a conjugate model."
        )
    return optax.constant_schedule(size)


def check_schedule(schedule: Schedule, first: int, count: int) -> None:
    """Refuse a schedule that leaves [0, 1] at any of the steps to be taken."""
    sizes = np.asarray(jax.vmap(schedule)(first + np.arange(count)))
    for step in np.flatnonzero(~((sizes >= 0) & (sizes <= 1)))[:1]:
        size = sizes[step] if math.isfinite(sizes[step]) else "not finite"
        raise ValueError(
            f"The natgrad_lr schedule must stay between 0 and 1, but is {size} at step "
            f"{first + step}."
        )
