"""Small models with known answers, and helpers, for the tests."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist

from numpyro_natgrad import NatGradSVI

KEY = jax.random.key(0)
X = np.linspace(-1, 1, 100)
Y = 1 + 2 * X + 0.5 * np.random.default_rng(0).standard_normal(100)


def design(x):
    return np.column_stack([np.ones(len(x)), x])


def regression(x, y=None, batch=None):
    w = numpyro.sample("w", dist.Normal(0, 10).expand([2]).to_event(1))
    with numpyro.plate("rows", len(x), subsample_size=batch):
        x, y = numpyro.subsample(x, event_dim=0), numpyro.subsample(y, event_dim=0)
        numpyro.sample("y", dist.Normal(w[0] + w[1] * x, 0.5), obs=y)


def linear_posterior(columns, y, noise=0.5, prior=10.0):
    """The exact mean and precision of a linear regression's weights."""
    precision = columns.T @ columns / noise**2 + np.eye(columns.shape[1]) / prior**2
    return np.linalg.solve(precision, columns.T @ y / noise**2), precision


def kl(mean, root, exact_mean, exact_precision):
    """KL(N(mean, root rootᵀ) ‖ the exact posterior), in nats."""
    mean, root = np.asarray(mean, float), np.asarray(root, float)
    ratio, offset = root.T @ exact_precision @ root, mean - exact_mean
    shape = np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1]
    return (shape + offset @ exact_precision @ offset) / 2


def dense_kl(params, exact):
    return kl(params["auto_loc"], params["auto_scale_tril"], *exact)


def mean_field_gap(mean, scale, exact):
    """Nats above the best diagonal Gaussian."""
    best = kl(exact[0], np.diag(np.diag(exact[1]) ** -0.5), *exact)
    return kl(mean, np.diag(scale), *exact) - best


def fit(model, guide, *args, steps=5000, optim=None, loss=None, options=None, **kwargs):
    """Run to the end, and return the parameters and the report."""
    svi = NatGradSVI(model, guide, optim, loss, **options or {})
    result = svi.run(KEY, steps, *args, progress_bar=False, **kwargs)
    return result.params, svi.report(result)
