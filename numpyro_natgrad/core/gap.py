"""How many nats a fit still is from its optimum.

One step's predicted gain is no guide: it includes the gradient's noise, and it misses slow
directions, such as a funnel's, whose small gradient keeps paying for many steps. Both show in how
far the iterate strays from its own average.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.control import Control
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.trees import blend

# The automatic step stops within this many nats, which is 0.14 sd were all of it in one mean,
# plus the second figure for each dimension.
TOLERANCE = 0.01
TOLERANCE_PER_DIM = 0.0006
# For the globals of a grouped guide, which is 0.1 sd in each.
TOLERANCE_PER_GLOBAL = 0.005
# A given step size never stops jittering, so it is held to a looser mark.
FIXED_STEP_TOLERANCE = 0.1
FIXED_STEP_TOLERANCE_PER_DIM = 0.002
# So is an average that has gone on for well over this many steps, unless its gap is over this
# many times its noise, as on a slow slope.
PATIENCE = 250
GAP_PER_NOISE = 10.0
# The slowest direction is taken to close at least this share of its distance in a full step.
SLOWEST_RATE = 0.02
# Without correlations to carry it, a group's scale closes about one part in the number of groups.
# Past this many, allowing for that would cost more steps than the tolerance, which grows, needs.
MOST_GROUPS = 200
# However large the total tolerance, no single variance may be off by more than this share.
WORST_VARIANCE_ERROR = 0.25


def tolerance(dim: int, is_automatic: bool) -> float:
    if is_automatic:
        return TOLERANCE + TOLERANCE_PER_DIM * dim
    return max(FIXED_STEP_TOLERANCE, FIXED_STEP_TOLERANCE_PER_DIM * dim)


def patient_tolerance(dim: int, is_automatic: bool, control: Control) -> Array:
    """Each halving of the gap doubles a noisy fit's cost, so a long average settles for less."""
    strict = tolerance(dim, is_automatic)
    relaxed = jnp.minimum(strict * control.count / PATIENCE, GAP_PER_NOISE * control.noise)
    return jnp.clip(relaxed, strict, tolerance(dim, False))


class Straying(NamedTuple):
    """Running averages of the iterate's distance from its average."""

    lag: Array  # the step sizes taken since the average's centre of mass
    distance: Array  # the KL divergence between the two
    squared_lag: Array

    @classmethod
    def start(cls) -> "Straying":
        return cls(jnp.zeros(()), jnp.zeros(()), jnp.zeros(()))

    def after_step(self, control: Control, size: Array, q: Product, average: Product) -> "Straying":
        """`q` is the new iterate, and `average` does not yet include it."""
        lag = jnp.where(control.count == 1, 0, self.lag) + size
        # The averaged gradient times the lag is the curvature times the mean's displacement.
        distance = lag * control.average.gradient @ (average.mean() - q.mean()) / 2
        distance += average.distance(q)
        distance = jnp.where(control.count == 1, control.mean_gain * lag**2, distance)
        means = blend(control.weight, (self.distance, self.squared_lag), (distance, lag**2))
        return Straying((1 - control.weight) * lag, *means)


def gaussian_gap(control: Control, straying: Straying, q: Product, is_averaged: bool) -> Array:
    """The gap of the average, or else of the iterate itself."""
    # Over a long lag this is the progress made during it, or twice the noise in the average.
    groups = 0 if q.is_one_dense else min(q.dim, MOST_GROUPS)
    payback = jnp.maximum(max(1 / SLOWEST_RATE, groups), 2 * straying.lag)
    distance = jnp.abs(straying.distance)
    speed = jnp.where(straying.squared_lag > 0, distance / straying.squared_lag, 0)
    jitter = 0 if is_averaged else distance
    return control.noise + control.average.gain() + speed * payback + jitter


def are_globals_close(control: Control, mean_gain: Array, dim: int) -> Array:
    """Many groups make a wide tolerance, of which their globals may have only their own share."""
    gap = mean_gain * control.noise_share + control.average.first(dim).gain()
    return gap < TOLERANCE + TOLERANCE_PER_GLOBAL * dim


def has_outlier(control: Control) -> Array:
    """Whether one variance is still far off, which a sum over many could hide."""
    worst = [jnp.abs(shape).max() for shape in jax.tree.leaves(control.average.shapes)]
    return jnp.array(worst).max(initial=0) > WORST_VARIANCE_ERROR


def rounding_gap(q: Product) -> Array:
    """The nats lost by merely rounding q's draws to the precision in use."""
    total = jnp.zeros(())
    for block in q.blocks:
        rounding = jnp.finfo(block.mean.dtype).eps * (jnp.abs(block.mean) + block.sd())
        total += ((rounding / block.conditional_sd()) ** 2).sum() / 2
    return total
