"""The default optimiser for parameters outside Gaussian sites, which come in any units."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

START_GAIN = 0.5
# The memory, in steps, of a gradient's size and of its agreement with the previous gradient.
MEMORY = 4
# Pure noise all but never reaches this agreement, of either sign.
CLEAR_AGREEMENT = 0.75
GROWTH = 1.5
RECOVERY = 1.05
SHRINKAGE = 0.7
# Steps that are noise may be this many sds long at first, and shorten with the step count.
JITTER = 1.0
JITTER_DECAY = 0.35
# No parameter moves by more than this share of 1 + its size in one step.
REACH = 0.5


def for_many_parameters() -> optax.GradientTransformation:
    """Adam, from a rate of 0.01 that decays as the inverse root of the step count."""
    return optax.adam(lambda step: 0.01 / jnp.sqrt(1 + step / 1000), b2=0.99)


class NewtonState(NamedTuple):
    params: Any
    count: Array  # type: ignore[assignment]
    gain: Array
    size: Array
    agreement: Array
    last: Array


class DampedNewton:
    """Newton steps, times a gain for each whitened coordinate.

    The curvature is that at a fixed q, which is too high where q follows the parameter. So a gain
    grows while successive gradients agree. It falls when they alternate, or are mostly noise.
    """

    def init(self, params: Any) -> NewtonState:
        zeros = jnp.zeros(ravel_pytree(params)[0].shape)
        return NewtonState(params, jnp.zeros(()), zeros + START_GAIN, zeros, zeros, zeros)

    def get_params(self, state: NewtonState) -> Any:
        return state.params

    def update(self, gradient: Any, state: NewtonState, root: Array, lag: Array) -> NewtonState:
        """`root` whitens the gradient. `lag` is the share of its way that q's step left undone."""
        # That share of the curvature at a fixed q still holds, and bounds a stable gain.
        state = state._replace(gain=jnp.minimum(state.gain, 1 / lag))
        flat, unravel = ravel_pytree(state.params)
        slope, count = ravel_pytree(gradient)[0] @ root, state.count + 1
        recent = jnp.maximum(jnp.hypot(slope, state.last), jnp.finfo(slope.dtype).tiny)
        latest = 2 * (slope / recent) * (state.last / recent)
        agreement = state.agreement + (latest - state.agreement) / MEMORY
        size = state.size + (jnp.abs(slope) - state.size) / MEMORY

        is_steady = (agreement > CLEAR_AGREEMENT) & (latest > 0)
        is_noisy = (agreement < 0) & (state.gain * size > JITTER * count**-JITTER_DECAY)
        is_unstable = (agreement < -CLEAR_AGREEMENT) | ((latest < 0) & (state.gain > 1))
        recovery = jnp.where(state.gain < START_GAIN, RECOVERY, 1)
        factor = jnp.select([is_steady, is_noisy | is_unstable], [GROWTH, SHRINKAGE], recovery)

        # The gain that sets a step is the one before it, or the noise in both would bias the fit.
        step = -root @ (state.gain * slope)
        excess = jnp.maximum(jnp.abs(step) / (REACH * (1 + jnp.abs(flat))), 1).max()
        gain = state.gain * jnp.where(excess > 1, jnp.minimum(factor, 1), factor)
        params = unravel((flat + step / excess).astype(flat.dtype))
        new = NewtonState(params, count, gain, size, agreement, slope)
        return jax.tree.map(lambda a, b: a.astype(b.dtype), new, state)
