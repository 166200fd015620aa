"""Run steps until they are done: many at a time on the device, watched from the host."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm.auto import tqdm

from numpyro_natgrad.core.iteration import Progress

State = TypeVar("State")

# The most steps in one compiled call. Being fixed, it lets one program serve any step count.
CAPACITY = 1024
# The host takes over about this often, to draw the progress bar and to notice an interrupt.
SECONDS_PER_CALL = 0.2
# Before anything has been timed, a call takes this many steps. Most small fits end within them.
FIRST_STEPS = 64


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
) -> tuple[State, Array]:
    """Call `advance(state, steps, capacity)` until `num_steps` are taken or the fit is over."""
    losses: Any = None
    done, steps = 0, min(FIRST_STEPS, num_steps)
    bar = tqdm(total=num_steps, delay=SECONDS_PER_CALL) if progress_bar else None
    while done < num_steps:
        started = time.perf_counter()
        new_state, latest = advance(state, steps, CAPACITY)
        if isinstance(latest, jax.core.Tracer):  # Under `jit` or `vmap` the host sees nothing.
            return advance(state, num_steps, num_steps)
        state, latest = new_state, np.asarray(latest)
        losses = np.empty(num_steps, latest.dtype) if losses is None else losses
        losses[done : done + steps] = latest[:steps]
        done += steps
        progress = Progress(*map(np.asarray, progress_of(state)))
        is_over = stops_early and (progress.is_converged or progress.is_hopeless)
        if bar is not None:
            bar.set_postfix_str(
                f"loss {latest[-1]:.4f}, step size {progress.step_size:.2g}, "
                f"estimated gap {progress.gap:.2g}",
                refresh=False,
            )
            bar.update(steps)
        if is_over:
            losses[done:] = latest[-1]
            break
        affordable = int(steps * SECONDS_PER_CALL / (time.perf_counter() - started))
        steps = min(max(affordable, 1), CAPACITY, num_steps - done)
    if bar is not None:
        bar.close()
    return state, jax.device_put(losses)
