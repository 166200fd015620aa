"""Simulated problems too large for the scorer's draws, with references that need none."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.linalg import solve_triangular
from scipy.special import expit

from benchmarks.guides import Gaussian
from benchmarks.scoring import entropy

PRIOR_SD = 10.0
# Nats from the optimum beyond which the logistic posterior is scored as if it were Gaussian.
FAR = 10.0


def _regression(x, y, batch_size, likelihood):
    with numpyro.plate("columns", x.shape[1]):
        weights = numpyro.sample("weights", dist.Normal(0.0, PRIOR_SD))
    with numpyro.plate("rows", len(y), subsample_size=batch_size) as rows:
        numpyro.sample("y", likelihood(x[rows] @ weights), obs=y[rows])


def logistic(x, y):
    _regression(x, y, 1000, lambda logits: dist.Bernoulli(logits=logits))


def conjugate(x, y):
    _regression(x, y, 500, lambda mean: dist.Normal(mean, 1.0))


def many_latents(y):
    centre = numpyro.sample("centre", dist.Normal(0.0, PRIOR_SD))
    with numpyro.plate("rows", len(y)):
        effects = numpyro.sample("effects", dist.Normal(centre, 1.0))
        numpyro.sample("y", dist.Normal(effects, 1.0), obs=y)


def unscaled_design(rng, rows, columns):
    """Return an intercept and uncentred columns with sds from 0.1 to 100, and a predictor."""
    scales = np.geomspace(0.1, 100.0, columns)
    x = rng.standard_normal((rows, columns))
    x += rng.uniform(-2.0, 2.0, columns)
    x *= scales
    x[:, 0] = 1.0
    predictor = x @ (rng.standard_normal(columns) / scales / math.sqrt(columns))
    return x, predictor - predictor.mean()


def logistic_data(rows=1_000_000, columns=50):
    rng = np.random.default_rng(0)
    x, logits = unscaled_design(rng, rows, columns)
    return x, (rng.random(rows) < expit(logits)).astype(float)


def conjugate_data(rows=50_000, columns=10):
    rng = np.random.default_rng(0)
    x, mean = unscaled_design(rng, rows, columns)
    return x, mean + rng.standard_normal(rows)


def on_device(x, y):
    return {"x": jnp.asarray(x), "y": jnp.asarray(y)}


def divergence(gaussian, other):
    """Return KL(gaussian ‖ other), or infinity if it is not finite."""
    if not gaussian.is_finite():
        return math.inf
    own, theirs = gaussian.cholesky(), other.cholesky()
    stacked = np.column_stack([own, gaussian.mean - other.mean])
    square = np.sum(solve_triangular(theirs, stacked, lower=True) ** 2)
    return float((square - len(own)) / 2 + entropy(theirs) - entropy(own))


def conjugate_posterior(x, y):
    precision = _precision(x, np.ones(len(x)))
    return _from_precision(np.linalg.solve(precision, x.T @ y), precision)


class LogisticScorer:
    """The full-batch loss of a Gaussian on `logistic`, measured from the optimum.

    Each logit is a one-dimensional Gaussian, so quadrature gives the loss. The optimum is taken to
    be the Laplace approximation, whose own gap falls as 1/rows.
    """

    def __init__(self, x, y):
        self._x, self._y = x, y
        mode = np.zeros(x.shape[1])
        decrement = math.inf
        while decrement > 1e-8:
            chance = expit(x @ mode)
            gradient = x.T @ (chance - y) + mode / PRIOR_SD**2
            precision = _precision(x, chance * (1 - chance))
            step = np.linalg.solve(precision, gradient)
            mode, decrement = mode - step, gradient @ step
        self.optimum = _from_precision(mode, precision)
        self._best = self._negative_elbo(self.optimum)

    def loss(self, gaussian):
        return self._negative_elbo(gaussian) - self._best if gaussian.is_finite() else math.inf

    def rough_loss(self, gaussian):
        """Return a cheap stand-in for `loss`, and no error."""
        estimate = divergence(gaussian, self.optimum)
        return (estimate if estimate > FAR else self.loss(gaussian)), 0.0

    def _negative_elbo(self, gaussian):
        cholesky = gaussian.cholesky()
        means, sds = self._x @ gaussian.mean, np.linalg.norm(self._x @ cholesky, axis=1)
        nodes, weights = np.polynomial.hermite_e.hermegauss(7)
        softplus = [np.logaddexp(0.0, means + node * sds).sum() for node in nodes]
        misfit = np.average(softplus, weights=weights) - self._y @ means
        penalty = (gaussian.mean @ gaussian.mean + np.sum(cholesky**2)) / (2 * PRIOR_SD**2)
        return float(misfit + penalty - entropy(cholesky))


def _precision(x, row_weights):
    return (x.T * row_weights) @ x + np.eye(x.shape[1]) / PRIOR_SD**2


def _from_precision(mean, precision):
    return Gaussian(mean, np.linalg.inv(np.linalg.cholesky(precision)).T)
