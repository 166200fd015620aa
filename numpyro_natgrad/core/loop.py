"""Run steps until they are done: many at a time on the device, watched from the host."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_natgrad.core.iteration import Progress
from numpyro_natgrad.core.progress_bar import ProgressBar

State = TypeVar("State")

# The most steps in one compiled call. Being fixed, it lets one program serve any step count.
CAPACITY = 1024
# The host takes over about this often, to draw the progress bar and to notice an interrupt.
SECONDS_PER_CALL = 0.2
# Each call maps its working memory afresh, which can cost half of a large step. So a call takes
# at least this many steps, as long as they fit in these seconds.
LEAST_STEPS_PER_CALL = 32
MOST_SECONDS_PER_CALL = 2.0
# A history holds each of the first steps, then as many for each factor of e in the step count.
HISTORY_DENSITY = 64
# Rows of (step, loss, step size, gap), where step 0 marks a free row. It lasts 3 million steps.
HISTORY_SHAPE = (12 * HISTORY_DENSITY, 4)


@dataclass
class Pace:
    """How many steps one call can afford. Kept between runs, it lets a short one make one call."""

    steps: int = 1


def recorded(history: Array, progress: Progress, loss: Array) -> Array:
    """`history` with the latest step in it."""
    share = progress.steps / HISTORY_DENSITY
    row = (HISTORY_DENSITY * jnp.where(share < 1, share, 1 + jnp.log(share))).astype(int)
    entry = jnp.array([progress.steps, loss, progress.step_size, progress.gap], history.dtype)
    return jax.lax.dynamic_update_index_in_dim(history, entry, row, 0)


def take_steps(
    step: Callable[[State], tuple[State, Array]],
    is_over: Callable[[State], Array],
    state: State,
    steps: Array,
    capacity: int,
) -> tuple[State, Array]:
    """Take up to `steps` steps, and return `capacity` losses, padded with the last."""

    def advance(carry: tuple[Array, State, Array]) -> tuple[Array, State, Array]:
        count, state, losses = carry
        state, loss = step(state)
        return count + 1, state, losses.at[count].set(loss)

    count, state, losses = jax.lax.while_loop(
        lambda carry: (carry[0] < steps) & ~is_over(carry[1]),
        advance,
        (jnp.array(0), state, jnp.zeros(capacity)),
    )
    return state, jnp.where(jnp.arange(capacity) < count, losses, losses[count - 1])


def run_steps(
    advance: Callable[[State, int, int], tuple[State, Array]],
    progress_of: Callable[[State], Progress],
    state: State,
    num_steps: int,
    stops_early: bool,
    progress_bar: bool,
    pace: Pace | None = None,
) -> tuple[State, Array]:
    """Call `advance(state, steps, capacity)` until `num_steps` are taken or the fit is over."""
    losses: Any = None
    done, pace = 0, pace or Pace()
    with ProgressBar(num_steps, progress_bar) as bar:
        while done < num_steps:
            started, steps = time.perf_counter(), min(pace.steps, num_steps - done)
            new_state, found = advance(state, steps, CAPACITY)
            if isinstance(found, jax.core.Tracer):  # Under `jit` or `vmap` the host sees nothing.
                return advance(state, num_steps, num_steps)
            before, latest = np.asarray(progress_of(state).steps), np.asarray(found)
            state, progress = new_state, jax.tree.map(np.asarray, progress_of(new_state))
            losses = np.empty(num_steps, latest.dtype) if losses is None else losses
            losses[done : done + steps] = latest[:steps]
            taken = int(progress.steps - before)
            rate = taken / (time.perf_counter() - started)
            least = min(LEAST_STEPS_PER_CALL, rate * MOST_SECONDS_PER_CALL)
            affordable = int(max(rate * SECONDS_PER_CALL, least))
            if not found.is_fully_addressable:  # Processes must agree, and their clocks differ.
                affordable = LEAST_STEPS_PER_CALL
            done, pace.steps = done + taken, min(max(affordable, 1), CAPACITY)
            bar.show(done, latest[-1], progress)
            if stops_early and (progress.is_converged or progress.is_hopeless):
                losses[done:] = latest[-1]
                break
    return state, jax.device_put(losses)
