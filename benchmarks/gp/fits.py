"""The model that every part fits, and the three ways to fit it.

It has an RBF kernel with a lengthscale for each input. Adam moves the kernel, the likelihood and
the inducing inputs.
"""

import warnings

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax

from numpyro_natgrad import ConvergenceWarning, NatGradSVI
from numpyro_natgrad.gp import SparseGP, fit_natgrads, observe

FAMILIES = {
    "whitened": gpx.variational_families.WhitenedVariationalGaussian,
    "plain": gpx.variational_families.VariationalGaussian,
    "dual": gpx.variational_families.DualVariationalGaussian,
}
ADAM_RATE = 0.01
# GPJax's default.
NATURAL_RATE = 0.1


def negative_elbo(model, data):
    is_dual = isinstance(model, FAMILIES["dual"])
    return -(gpx.objectives.dual_elbo if is_dual else gpx.objectives.elbo)(model, data)


def build(family, inducing_inputs, is_binary=False):
    kernel = gpx.kernels.RBF(lengthscale=jnp.ones(inducing_inputs.shape[1]))
    prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero())
    likelihood = gpx.likelihoods.Bernoulli() if is_binary else gpx.likelihoods.Gaussian()
    return FAMILIES[family](prior * likelihood, inducing_inputs)


def synthetic(rows, is_binary=False):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, 4))
    y = np.sin(x[:, :1]) + 0.3 * rng.standard_normal((rows, 1))
    return gpx.Dataset(jnp.asarray(x), jnp.asarray(y > 0 if is_binary else y, float))


def ours(model, data, **settings):
    optim = optax.adam(ADAM_RATE)
    return fit_natgrads(model=model, train_data=data, optim=optim, verbose=False, **settings)


@eqx.filter_jit  # Called bare, it compiles every time.
def theirs(model, data, **settings):
    optim = optax.adam(ADAM_RATE)
    return gpx.fit_natgrads(model=model, train_data=data, optim=optim, verbose=False, **settings)


def in_numpyro(family, data, batch_size=None, method="salimbeni"):
    """The same regression as a `SparseGP`, and a function from a step count to its parameters."""
    gp = SparseGP("f", family.model.prior, data.X[: family.num_inducing], learn_inducing=True)

    def model(x, y):
        f, noise = gp.sample(), numpyro.param("noise", 1.0, constraint=dist.constraints.positive)
        with numpyro.plate("rows", len(x), subsample_size=batch_size) as i:
            x, y = (x, y) if batch_size is None else (x[i], y[i])
            observe("y", lambda f: dist.Normal(f, noise), f(x), obs=y)

    svi = NatGradSVI(model, gp.guide, optax.adam(ADAM_RATE), natgrad_lr=NATURAL_RATE, method=method)
    y = data.y[:, 0]

    def fit(num_iters):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return svi.run(jax.random.key(0), num_iters, data.X, y, progress_bar=False).params

    return gp, fit


def print_header(title, *columns):
    print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
