"""The user's `optim` and `natgrad_lr`, in the form that an iteration takes them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpyro.infer import SVI
from numpyro.optim import Minimize

from numpyro_natgrad.core.default_optimiser import DampedNewton, for_many_parameters
from numpyro_natgrad.core.whitening import MAX_WHITENED

Schedule = Callable[[Array], Array]

# Enough updates for an optimiser that starts late, or accumulates, to show that it moves.
TRIAL_UPDATES = 10_000


def as_numpyro_optimiser(optim: Any) -> Any:
    """Anything that `SVI` accepts, wrapped as `SVI` wraps it."""
    return SVI(None, None, optim, None).optim


def optimiser_for(optim: Any, params: Mapping[str, Any], natural: Sequence[str]) -> Any:
    """What steps the parameters that are not `natural`; `optim` may be None for the default."""
    if optim is not None:
        return WithPlaceholders(optim, _tiny({name: params[name] for name in natural}, 0.0))
    others = jax.tree.leaves([value for name, value in params.items() if name not in natural])
    is_few = sum(value.size for value in others) <= MAX_WHITENED
    return DampedNewton() if is_few else as_numpyro_optimiser(for_many_parameters())


@dataclass(frozen=True)
class WithPlaceholders:
    """Shows an optimiser every parameter's name, since it may label them, at no cost in memory."""

    optim: Any
    placeholders: dict[str, Any]

    @property
    def minimises(self) -> bool:
        """Whether the optimiser takes the whole loss, and not one gradient."""
        return isinstance(self.optim, Minimize)

    def minimise(self, loss: Callable[[dict[str, Any]], Array], state: Any) -> tuple[Array, Any]:
        (value, _), state = self.optim.eval_and_update(
            lambda params: (loss(self._without(params)), None), state
        )
        return value, state

    def init(self, params: dict[str, Any]) -> Any:
        return self.optim.init(params | self.placeholders)

    def update(self, gradient: dict[str, Any], state: Any, value: Array) -> Any:
        return self.optim.update(gradient | self.placeholders, state, value=value)

    def get_params(self, state: Any) -> dict[str, Any]:
        return self._without(self.optim.get_params(state))

    def _without(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in params.items() if name not in self.placeholders}


def _tiny(params: Mapping[str, Any], value: float) -> dict[str, Any]:
    return jax.tree.map(lambda x: np.full((1,) * x.ndim, value, x.dtype), dict(params))


def frozen_parameters(optim: Any, params: Mapping[str, Any]) -> list[str]:
    """The parameters that `optim` leaves as they are, whatever their gradient."""
    if optim is None or isinstance(optim, Minimize):
        return []

    def moves(state: Any) -> dict[str, Array]:
        ended = optim.get_params(state)
        leaves = {name: jax.tree.leaves(value) for name, value in ended.items()}
        return {name: jnp.array([leaf.any() for leaf in leaves[name]]).any() for name in leaves}

    @jax.jit
    def trial(start: dict[str, Any], gradient: dict[str, Any]) -> dict[str, Array]:
        def update(carry: tuple[Array, Any]) -> tuple[Array, Any]:
            return carry[0] + 1, optim.update(gradient, carry[1], value=jnp.ones(()))

        def is_open(carry: tuple[Array, Any]) -> Array:
            return (carry[0] < TRIAL_UPDATES) & ~jnp.array(list(moves(carry[1]).values())).all()

        return moves(jax.lax.while_loop(is_open, update, (jnp.array(0), optim.init(start)))[1])

    with jax.core.eval_context():
        moved = jax.device_get(trial(_tiny(params, 0.0), _tiny(params, 1.0)))
    return [name for name in params if not moved[name]]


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
    sizes = np.asarray(jax.vmap(schedule)(jnp.asarray(first + np.arange(count))))
    for step in np.flatnonzero(~((sizes >= 0) & (sizes <= 1)))[:1]:
        size = sizes[step] if math.isfinite(sizes[step]) else "not finite"
        raise ValueError(
            f"The natgrad_lr schedule must stay between 0 and 1, but is {size} at step "
            f"{first + step}."
        )
