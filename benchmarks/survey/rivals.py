"""Tasks for other kinds of inference: NUTS, and BlackJAX's Pathfinder and full-rank VI."""

import functools

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import initialize_model

from benchmarks.guides import Gaussian
from benchmarks.peers import ADAM_COLD_STEPS, time_nuts
from benchmarks.survey.fitting import KEY, PARTICLES, decaying_adam

NUTS_CAP = 8.0
# BlackJAX's default of 30 iterations leaves L-BFGS far from the mode on unscaled data.
PATH_LENGTH, PATH_DRAWS = 200, 25
# It diverges at the rate that `SVI` gets.
FULL_RANK_RATE = 0.03


def nuts(watch, model, data):
    times = time_nuts(model, data, NUTS_CAP)
    watch.warm, watch.cold = times.warm, times.cold
    watch.note_memory()
    watch.note = "**stopped unfinished**" if times.capped else "1,000 + 1,000"


def pathfinder(watch, model, data):
    from blackjax.vi import pathfinder

    def fit(log_density, start):
        return pathfinder.approximate(KEY(), log_density, start, PATH_DRAWS, maxiter=PATH_LENGTH)[0]

    state, potential = _watch(watch, model, data, fit)

    @jax.jit
    def loss(state):
        draws, log_q = pathfinder.sample(KEY(), state, PARTICLES)
        return (log_q + jax.vmap(potential)(draws)).mean()

    watch.note, watch.fit = f"one path of up to {PATH_LENGTH}", float(loss(state))


def full_rank(watch, model, data):
    from blackjax.vi import fullrank_vi

    optimiser = decaying_adam(FULL_RANK_RATE)

    def fit(log_density, start):
        def step(state, key):
            return fullrank_vi.step(key, state, log_density, optimiser)

        keys = jax.random.split(KEY(), ADAM_COLD_STEPS)
        return jax.lax.scan(step, fullrank_vi.init(start, optimiser), keys)[0]

    state, _ = _watch(watch, model, data, fit)
    mean = np.asarray(ravel_pytree(state.mu)[0])
    root = np.asarray(fullrank_vi._unflatten_cholesky(state.chol_params, len(mean)))
    watch.note, watch.fit = f"{ADAM_COLD_STEPS:,} steps of 5 draws", Gaussian(mean, root)


def _watch(watch, model, data, fit):
    """Time `fit(log_density, start)`, and return its result and the potential energy."""

    @functools.cache
    def prepare():
        found = initialize_model(KEY(), model, model_kwargs=data)
        compiled = jax.jit(functools.partial(fit, lambda z: -found.potential_fn(z)))
        return functools.partial(compiled, found.param_info.z), found.potential_fn

    return watch.both(lambda: prepare()[0]()), prepare()[1]
