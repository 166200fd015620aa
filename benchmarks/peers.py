"""Time Adam and NUTS. Their warm times count compiled steps only: no set-up and no tracing."""

from typing import NamedTuple

import jax
import optax
from numpyro.infer import NUTS, SVI, Trace_ELBO

from benchmarks.adam import Adam
from benchmarks.clock import timed
from benchmarks.guides import GUIDES

ADAM_COLD_STEPS = 10_000
# Seconds of cold steps beyond which only a second's worth is run, and the rest extrapolated.
ADAM_COLD_LIMIT = 15.0
# Seconds of stepping in each measurement of Adam's time per step.
ADAM_SAMPLE = 0.2

NUTS_WARMUP = NUTS_DRAWS = 1000
# Iterations between looks at the clock.
NUTS_CHUNK = 10


class AdamTimes(NamedTuple):
    warm: float  # seconds for the steps that the search found
    cold: float | None  # seconds for a first `SVI.run` of ADAM_COLD_STEPS
    extrapolated: bool


class NutsTimes(NamedTuple):
    warm: float
    cold: float
    capped: bool  # if so, both times are lower bounds


def time_adam(model, data, family, search, time_cold):
    """Time the steps that `search` found; `time_cold` makes sense in a fresh process only."""
    extrapolated = search.step_cost * ADAM_COLD_STEPS > ADAM_COLD_LIMIT
    cold_steps = max(round(1 / search.step_cost), 1) if extrapolated else ADAM_COLD_STEPS

    def first_run():
        svi = SVI(model, GUIDES[family](model), optax.adam(0.01), Trace_ELBO())
        return svi.run(jax.random.key(0), cold_steps, progress_bar=False, **data)

    first = timed(first_run)[1] if time_cold else None
    adam = Adam(model, data, family)
    steps = max(round(ADAM_SAMPLE / search.step_cost), 20)
    times = [timed(lambda: adam.advance(adam.start, steps, "0.001"))[1] for _ in range(2)]
    per_step = min(times) / steps
    cold = first + (ADAM_COLD_STEPS - cold_steps) * per_step if time_cold else None
    return AdamTimes(search.steps * per_step, cold, extrapolated)


def time_nuts(model, data, cap):
    """Time one chain with default settings, and give up after `cap` seconds of sampling."""

    def prepare():
        kernel = NUTS(model)
        state = kernel.init(jax.random.key(0), NUTS_WARMUP, model_args=(), model_kwargs=data)

        def advance(state):
            return jax.lax.fori_loop(0, NUTS_CHUNK, lambda _, s: kernel.sample(s, (), data), state)

        return state, jax.jit(advance).lower(state).compile()

    (state, advance), setup = timed(prepare)
    remaining, warm = NUTS_WARMUP + NUTS_DRAWS, 0.0
    while remaining > 0 and warm < cap:
        state, seconds = timed(lambda state=state: advance(state))
        remaining -= NUTS_CHUNK
        warm += seconds
    return NutsTimes(warm, setup + warm, capped=remaining > 0)
