"""Tasks for sparse Gaussian processes, on the same rows. GPJax is imported only by these."""

import functools

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax

from benchmarks.survey.fitting import KEY
from numpyro_natgrad import NatGradSVI

INDUCING, STEPS, NATGRAD_LR = 32, 50, 0.1


def fit_natgrads(watch, model, data, gpjax=False):
    from benchmarks.gp import fits

    family, rows = _problem(data)
    fit = functools.partial(fits.theirs, objective=fits.negative_elbo) if gpjax else fits.ours
    _, history = watch.both(lambda: fit(family, rows, num_iters=STEPS, natgrad_lr=NATGRAD_LR))
    watch.note, watch.fit = f"{STEPS} steps", float(history[-1])


def sparse_gp(watch, model, data):
    family, rows = _problem(data)
    svi = functools.cache(lambda: _in_numpyro(family)[1])
    result = watch.both(lambda: svi().run(KEY(), STEPS, rows.X, rows.y[:, 0], progress_bar=False))
    watch.note, watch.fit = f"{STEPS} steps", float(result.losses[-1])


def predict(watch, model, data):
    family, rows = _problem(data)
    term, svi = _in_numpyro(family)
    params = svi.get_params(svi.init(KEY(), rows.X, rows.y[:, 0]))
    watch.both(lambda: term.predict(params, rows.X))


def gpjax_predict(watch, model, data):
    import equinox

    @equinox.filter_jit
    def moments(family, x):
        f = family.condition(None)(x, covariance="diagonal")
        return f.mean, f.variance

    family, rows = _problem(data)
    watch.both(lambda: moments(family, rows.X))


def _problem(data):
    """Standardised, as a GP's inputs usually are, with inducing inputs that do not coincide."""
    from benchmarks.gp import fits

    x = np.column_stack([data["x"], data["age"]])
    x, y = ((values - values.mean(0)) / values.std(0) for values in (x, data["y"][:, None]))
    inducing = np.random.default_rng(0).standard_normal((INDUCING, x.shape[1]))
    return fits.build("whitened", jax.device_put(inducing)), fits.gpx.Dataset(
        *jax.device_put((x, y))
    )


def _in_numpyro(family):
    from benchmarks.gp.fits import ADAM_RATE
    from numpyro_natgrad.gp import SparseGP, observe

    inducing = family.inducing_inputs.unwrap()
    term = SparseGP("f", family.model.prior, inducing, learn_inducing=True)

    def model(x, y):
        f, noise = term.sample(), numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
        with numpyro.plate("rows", len(x)):
            observe("y", lambda f: dist.Normal(f, noise), f(x), obs=y)

    optim = optax.adam(ADAM_RATE)
    return term, NatGradSVI(model, term.guide, optim, natgrad_lr=NATGRAD_LR, method="salimbeni")
