"""Tasks for other kinds of inference: NUTS, and BlackJAX's Pathfinder and full-rank VI."""

import functools

import jax
from numpyro.infer.util import initialize_model

from benchmarks.peers import ADAM_COLD_STEPS, time_nuts
from benchmarks.survey.fitting import KEY, PARTICLES, decaying_adam

NUTS_CAP = 8.0
# BlackJAX's default of 30 iterations leaves L-BFGS far from the mode on unscaled data.
PATH_LENGTH, PATH_DRAWS = 200, 25


def nuts(watch, model, data):
    times = time_nuts(model, data, NUTS_CAP)
    watch.warm, watch.cold = times.warm, times.cold
    watch.note_memory()
    watch.note = "**stopped unfinished**" if times.capped else "1,000 + 1,000"


def pathfinder(watch, model, data):
    from blackjax.vi import pathfinder

    def fit(log_density, start):
        return pathfinder.approximate(KEY(), log_density, start, PATH_DRAWS, maxiter=PATH_LENGTH)[0]

    _watch(watch, model, data, fit, lambda state: pathfinder.sample(KEY(), state, PARTICLES))
    watch.note = f"one path of up to {PATH_LENGTH}"


def full_rank(watch, model, data):
    from blackjax.vi import fullrank_vi

    def fit(log_density, start):
        def step(state, key):
            return fullrank_vi.step(key, state, log_density, decaying_adam())

        state = fullrank_vi.init(start, decaying_adam())
        return jax.lax.scan(step, state, jax.random.split(KEY(), ADAM_COLD_STEPS))[0]

    def sample(state):
        draws = fullrank_vi.sample(KEY(), state, PARTICLES)
        log_q = fullrank_vi.generate_fullrank_logdensity(state.mu, state.chol_params)
        return draws, jax.vmap(log_q)(draws)

    _watch(watch, model, data, fit, sample)
    watch.note = f"{ADAM_COLD_STEPS:,} steps of 5 draws"


def _watch(watch, model, data, fit, sample):
    """Time `fit(log_density, start)`, and score `sample(state)`'s draws and their log q."""

    @functools.cache
    def prepare():
        found = initialize_model(KEY(), model, model_kwargs=data)
        compiled = jax.jit(functools.partial(fit, lambda z: -found.potential_fn(z)))
        return found, functools.partial(compiled, found.param_info.z)

    @jax.jit
    def loss(state):
        draws, log_q = sample(state)
        return (log_q + jax.vmap(prepare()[0].potential_fn)(draws)).mean()

    watch.fit = float(loss(watch.both(lambda: prepare()[1]())))
