"""Tasks that fit the model: `NatGradSVI`, and `SVI` with Adam, through the same calls."""

import functools

import jax
import optax
from numpyro.infer import SVI, Trace_ELBO

import numpyro_natgrad
from benchmarks.guides import GUIDES, read_gaussian
from benchmarks.peers import ADAM_COLD_STEPS

KEY = functools.partial(jax.random.key, 0)  # no array may exist before the precision is set
FAMILIES = dict(GUIDES)
if hasattr(numpyro_natgrad, "AutoHierarchicalNormal"):
    FAMILIES["hierarchical"] = numpyro_natgrad.AutoHierarchicalNormal
MOST_STEPS, UPDATES = 2000, 100
# Draws for the loss of a fit that `Scorer` cannot read.
PARTICLES = 4096


def decaying_adam(rate=0.1, steps=ADAM_COLD_STEPS):
    return optax.adam(optax.cosine_decay_schedule(rate, steps))


def build(model, family="dense", adam_steps=None, **settings):
    guide = FAMILIES[family](model)
    if adam_steps:
        return SVI(model, guide, decaying_adam(steps=adam_steps), Trace_ELBO())
    return numpyro_natgrad.NatGradSVI(model, guide, **settings)


def run(watch, model, data, steps=MOST_STEPS, bar=False, **settings):
    svi = functools.cache(lambda: build(model, **settings))
    result = watch.both(lambda: svi().run(KEY(), steps, progress_bar=bar, **data))
    report = svi().report(result)
    watch.note = f"{report.steps:,} steps{'' if report.converged else ', **not converged**'}"
    watch.fit = _fit(svi(), result.params, data)


def adam_run(watch, model, data, family="dense", steps=ADAM_COLD_STEPS, bar=False):
    """`SVI.run` compiles on every call, which its warm time is spared unless it has the bar."""
    svi = functools.cache(lambda: build(model, family, steps))

    def whole():
        return svi().run(KEY(), steps, progress_bar=bar, **data)

    result = watch.first(whole)

    @jax.jit
    def loop(state):
        return jax.lax.scan(lambda s, _: svi().update(s, **data), state, length=steps)

    if bar:
        watch.again(whole)
    else:
        watch.again(functools.partial(loop.lower(result.state).compile(), result.state))
    watch.note, watch.fit = f"{steps:,} steps", _fit(svi(), result.params, data)


def init(watch, model, data, adam=False):
    svi = functools.cache(lambda: build(model, adam_steps=adam and UPDATES))
    watch.both(lambda: svi().init(KEY(), **data))


def update(watch, model, data, adam=False):
    """The first call includes `init`. `SVI.update` is jitted, as its users do; ours is bare."""

    @functools.cache
    def start():
        svi = build(model, adam_steps=adam and UPDATES)
        return svi, jax.jit(svi.update) if adam else svi.update, svi.init(KEY(), **data)

    def loop():
        _, step, state = start()
        for _ in range(UPDATES):
            state, _ = step(state, **data)
        return state

    state, svi = watch.both(loop), start()[0]
    watch.note, watch.fit = f"{UPDATES} steps", _fit(svi, svi.get_params(state), data)


def _fit(svi, params, data):
    if type(svi.guide) in GUIDES.values() and "age_sd" not in params:
        return read_gaussian(svi.guide, params)
    elbo = Trace_ELBO(PARTICLES)
    return float(jax.jit(lambda p: elbo.loss(KEY(), p, svi.model, svi.guide, **data))(params))
