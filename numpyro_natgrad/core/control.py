"""The automatic step size, and when the average of the iterates starts afresh.

The iterate moves at as large a step as is stable, and so keeps jittering with the noise of its
gradients. What the user gets is an average of recent iterates. The natural gradients are
averaged with the same weights, which tells their signal from their noise.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.trees import blend, dot

# Step t has weight t² in the average, which forgets the start and costs under twice the variance.
AVERAGE_POWER = 2
# Successive gradients with this cosine leave the step size as it is. Pure noise gives −α/2.
STEADY_COSINE = -0.3
# The step size follows the cosine in full for this many steps, then ever less: a step size that
# depends on the gradient it multiplies would bias the average.
NIMBLE_STEPS = 8
# Jitter biases the average by its square. This keeps that bias under the noise left in it.
JITTER_ALLOWANCE = 0.25
# A step size of this over the step count still forgets its start in good time.
SLOWEST_DECAY = 4.0
# The average restarts when the iterate is this many times closer to the optimum,
RESTART_CLOSER = 4.0
# when the mean gradient is this many times its own noise,
RESTART_DRIFT = 10.0
# or when two gradients running are this many times the usual, as on new data.
RESTART_JUMP = 100.0
# It also restarts while this many steps running gain this many nats, and the gain lasts. Noise does
# that now and then, so a longer average takes a longer streak.
RESTART_STREAK = 2
CLEAR_GAIN = 1.0
# A descent shortens a few steps. Where that goes on, as in a neural network, full steps keep
# widening q into walls, whose spikes restart the average. So the step size gets a ceiling, and
# a restart takes more evidence.
TOLERATED_SETBACKS = 20
SETBACK_MEMORY = 500
# An average that had got going and has to restart counts as this many setbacks.
RELAPSE_SETBACKS = 2
# One draw far out in a heavy tail would undo a long average. So its step is trimmed to this many
# times the usual gain, times the root of the average's length: the bias falls as the noise does.
SPIKE = 4.0
FIRST_TRIMMED = 32


class Tangent(NamedTuple):
    """A natural gradient. The mean's part is not in local coordinates, which jitter."""

    gradient: Array
    direction: Array  # the Newton direction: curvature⁻¹ gradient
    shapes: tuple[Any, ...]  # G, by block

    def first(self, dim: int) -> "Tangent":
        """The part of the first block, which has `dim` means."""
        return Tangent(self.gradient[:dim], self.direction[:dim], self.shapes[:1])

    def overlap(self, other: "Tangent") -> Array:
        means = self.gradient @ other.direction + self.direction @ other.gradient
        return (means + dot(self.shapes, other.shapes)) / 4

    def gain(self) -> Array:
        """The nats that a full step is predicted to gain: ½‖g‖² + ¼‖G‖²."""
        return jnp.abs(self.gradient @ self.direction) / 2 + dot(self.shapes, self.shapes) / 4


class Control(NamedTuple):
    step_size: Array
    count: Array  # type: ignore[assignment]  # steps in the average
    noise_share: Array  # the sum of the average's squared weights
    last: Tangent
    average: Tangent
    last_gain: Array
    mean_gain: Array  # the average of the steps' gains
    local_gain: Array  # the same for subsampled rows, scaled up to all of them
    usual_gain: Array  # the sum of those two, one step earlier
    setbacks: Array  # recent shortened steps and relapses; no restart clears them
    trim: Array  # the share of the latest step that counts

    @classmethod
    def start(cls, zero: Tangent, max_size: float) -> "Control":
        one, nothing = jnp.ones(()), jnp.zeros(())
        return cls._make([max_size * one, nothing, one, zero, zero, *[nothing] * 5, one])

    @property
    def weight(self) -> Array:
        """The latest step's weight in the average."""
        return average_weight(self.count)

    @property
    def ceiling(self) -> Array:
        return jnp.minimum(1, TOLERATED_SETBACKS / self.setbacks) ** 2

    def after_search(self, is_shortened: Array) -> "Control":
        return self._replace(setbacks=(1 - 1 / SETBACK_MEMORY) * self.setbacks + is_shortened)

    @property
    def noise(self) -> Array:
        """The gain that noise alone gives the averaged gradient."""
        return self.mean_gain * self.noise_share


def average_weight(count: Array) -> Array:
    return (AVERAGE_POWER + 1) / (jnp.maximum(count, 1) + AVERAGE_POWER)


class Descent(NamedTuple):
    """Tells the large, erratic gradients of a descent from noise, by whether their gains last."""

    loss: Array  # after the last step, on that step's random numbers
    gain: Array  # of the last step, on the same
    streak: Array

    @classmethod
    def start(cls) -> "Descent":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros((), int))

    def checked(self, fresh_loss: Array) -> "Descent":
        lasts = (self.gain > CLEAR_GAIN) & (jnp.abs(fresh_loss - self.loss) < self.gain / 2)
        return self._replace(streak=jnp.where(lasts, self.streak + 1, 0))


def observe(
    control: Control,
    tangent: Tangent,
    local_gain: Array,
    descent: Descent,
    dim: int,
    negligible: float,
    max_size: float,
) -> Control:
    """Take in one step's natural gradient, and choose that step's size."""
    gain, drift = tangent.gain(), control.average.gain()
    latest = jnp.array([gain + local_gain, control.last_gain])
    usual = control.mean_gain + control.local_gain
    # Written so that a gain that has overflowed restarts the average too.
    closer = RESTART_CLOSER / control.ceiling**2
    is_closer = ~(closer * latest.max() >= usual * control.noise_share + drift)
    is_drifting = drift > RESTART_DRIFT * control.noise
    has_jumped = (latest.min() > RESTART_JUMP * control.usual_gain) & (control.count > 1)
    streak = RESTART_STREAK / control.ceiling + control.count // NIMBLE_STEPS
    is_descending = (descent.streak >= streak) | jnp.isinf(usual)
    restarts = (is_closer | is_drifting | has_jumped | is_descending) & ~(usual < negligible)

    is_relapse = restarts & (control.count > 2)
    count = jnp.where(restarts, 1, control.count + 1)
    most = SPIKE * jnp.sqrt(count) * usual
    is_spike = (count > FIRST_TRIMMED) & (gain > most) & (usual > negligible)
    trim = jnp.where(is_spike, jnp.sqrt(most / gain), 1)
    tangent, gain = jax.tree.map(lambda x: trim * x, tangent), trim**2 * gain
    weight = average_weight(count)
    noise_share = (1 - weight) ** 2 * control.noise_share + weight**2
    average, mean_gain, local_mean = blend(
        weight,
        (control.average, control.mean_gain, control.local_gain),
        (tangent, gain, local_gain),
    )

    cosine = tangent.overlap(control.last) / jnp.sqrt(gain) / jnp.sqrt(control.last.gain())
    push = jnp.clip(jnp.nan_to_num(cosine), -1, 1) - STEADY_COSINE
    wanted = control.step_size * jnp.exp(push * jnp.minimum(1, NIMBLE_STEPS / count))
    unbiased = jnp.sqrt(JITTER_ALLOWANCE * dim * noise_share / mean_gain)
    limit = jnp.minimum(
        jnp.minimum(control.ceiling, max_size), jnp.fmax(unbiased, SLOWEST_DECAY / count)
    )
    return Control(
        step_size=jnp.minimum(wanted, limit),
        count=count,
        noise_share=noise_share,
        last=tangent,
        average=average,
        last_gain=latest[0],
        mean_gain=mean_gain,
        local_gain=local_mean,
        usual_gain=usual,
        setbacks=control.setbacks + RELAPSE_SETBACKS * is_relapse,
        trim=trim,
    )


def local_step_size(control: Control, rounds: Array, tolerance: float) -> Array:
    """The step size of subsampled rows, which are averaged by a falling step size alone.

    It is 1 for the first of the `rounds` that each leave no row out. It then falls only until the
    rows' jitter, half of α times their gain, is within the tolerance.
    """
    enough = tolerance / (2 * control.local_gain)
    return jnp.minimum(1, jnp.fmax(1 / rounds, enough))
