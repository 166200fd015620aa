"""The default optimiser for parameters outside Gaussian sites, which come in any units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

START_RATE = 0.01
# The memory, in steps, of the gradient's size and of its agreement with the previous gradient.
SIZE_MEMORY = 50
AGREEMENT_MEMORY = 4
# Pure noise all but never reaches this agreement, of either sign.
CLEAR_AGREEMENT = 0.75
GROWTH = 1.3
SHRINKAGE = 0.5
# The remembered size may exceed the latest gradients by this factor: first gradients are huge.
MAX_STALENESS = 30.0
MOMENTUM = 0.9
# Under noise a rate falls by this share of itself, over the step count, in each step.
NOISE_DECAY = 0.5
DECAY_DELAY = 100


class _Memory(NamedTuple):
    rate: Array
    size: Array
    agreement: Array
    last: Array
    velocity: Array


class SelfTuningState(NamedTuple):
    count: Array
    memory: Any


def self_tuning() -> optax.GradientTransformation:
    """RMSProp with momentum, in which each coordinate finds its own learning rate.

    A rate grows while successive gradients agree, and is cut when they alternate. While they are
    noise, it decays as the inverse root of the step count.
    """

    def init(params: Any) -> SelfTuningState:
        def start(param: Array) -> _Memory:
            return _Memory(jnp.full_like(param, START_RATE), *[jnp.zeros_like(param)] * 4)

        return SelfTuningState(jnp.zeros((), int), jax.tree.map(start, params))

    def update(gradients: Any, state: SelfTuningState, params: Any = None) -> tuple[Any, Any]:
        count = state.count + 1
        memory = jax.tree.map(lambda g, old: _remember(g, old, count), gradients, state.memory)
        updates = jax.tree.map(lambda _, new: new.velocity, gradients, memory)
        return updates, SelfTuningState(count, memory)

    return optax.GradientTransformation(init, update)


def _remember(gradient: Array, old: _Memory, count: Array) -> _Memory:
    recent = jnp.hypot(gradient, old.last)
    is_used = gradient != 0  # a row outside the batch has no gradient, and stays as it is
    share = 1 / jnp.minimum(count, SIZE_MEMORY)
    size = jnp.hypot(jnp.sqrt(1 - share) * old.size, jnp.sqrt(share) * gradient)
    size = jnp.minimum(size, MAX_STALENESS * recent)

    latest = 2 * (gradient / recent) * (old.last / recent)
    agreement = old.agreement + (latest - old.agreement) / AGREEMENT_MEMORY
    is_steady, is_unstable = agreement > CLEAR_AGREEMENT, agreement < -CLEAR_AGREEMENT
    decay = 1 - NOISE_DECAY / (count + DECAY_DELAY)
    factor = jnp.select([is_steady & (latest > 0), is_unstable], [GROWTH, SHRINKAGE], decay)
    # A rate makes up for a size that is cut, so that the cut is no jump in the step.
    rate = old.rate * factor
    is_downhill = is_steady & (gradient * old.velocity < 0)
    velocity = jnp.where(is_downhill, MOMENTUM * old.velocity, 0) - rate * gradient / size

    new = _Memory(rate, size, agreement, gradient, velocity)
    idle = old._replace(velocity=jnp.zeros_like(gradient))
    return jax.tree.map(lambda a, b: jnp.where(is_used, a, b).astype(b.dtype), new, idle)
