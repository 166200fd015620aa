"""Problems on which the textbook natural step fails."""

import equinox as eqx
import gpjax as gpx
import jax
import numpy as np
import optax
import pytest
from gp_problems import DUAL, INDUCING, NOISE, PLAIN, WHITENED, X, dataset, frozen, loss_of

from numpyro_natgrad.gp import fit_natgrads

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*float64")
families = pytest.mark.parametrize("family", [PLAIN, WHITENED, DUAL])
WAVE = np.sin(2 * X)


def fit(model, y, **settings):
    call = {"model": model, "train_data": dataset(y), "optim": optax.adam(0.01), "verbose": False}
    return fit_natgrads(**call, **settings)[0]


def fitted_loss(model, y, **settings):
    return float(loss_of(fit(model, y, **settings), dataset(y)))


@eqx.filter_jit
def predict(model):
    prediction = model.predict(jax.numpy.asarray(X))
    return prediction.mean, prediction.variance


def closed_form(y, sd, dtype=np.longdouble, inducing=INDUCING):
    """The optimal mean of f(X), by elimination, since LAPACK has no extended precision."""

    def whiten(matrix, right):
        rows = np.hstack([matrix, right])
        for i in range(len(rows)):
            rows[i] /= np.sqrt(rows[i, i])
            rows[i + 1 :] -= np.outer(rows[i, i + 1 : len(rows)], rows[i])
        return rows[:, len(rows) :]

    z, identity = inducing.astype(dtype), np.eye(len(inducing))
    gram, cross = (np.exp(-((z[:, None] - x) ** 2) / 2) for x in (z, X[:, 0]))
    design = whiten(gram + 1e-6 * identity, cross) / sd
    half = whiten(identity + design @ design.T, design)
    return (half.T @ (half @ y))[:, 0]


@families
@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
def test_one_step_is_exact_and_the_second_changes_nothing(family):
    for offset in 0, 1e3, 1e6:
        for sd in 1.0, 1e-3, 1e-6:
            y, model = WAVE + sd * NOISE + offset, frozen(family, gpx.likelihoods.Gaussian(sd))
            exact = closed_form(y, sd)
            allowed = 10 * max(np.abs(closed_form(y, sd, float) - exact).max(), 2e-15 * offset)
            for steps in 1, 2:
                mean, _ = predict(fit(model, y, natgrad_lr=1, num_iters=steps))
                assert np.abs(np.asarray(mean) - exact).max() < allowed, (offset, sd, steps)


@families
def test_float32(family):
    # Each inducing point twice in both cases, so that they share one program.
    twice = np.repeat(INDUCING, 2)
    with jax.enable_x64(False):
        for offset, sd, allowed in (100, 1.0, 3e-4), (0, 1e-3, 1e-2):
            y = WAVE + sd * NOISE + offset
            model = frozen(family, gpx.likelihoods.Gaussian(sd), inducing=twice)
            mean, variance = predict(fit(model, y, natgrad_lr=1, num_iters=2))
            assert np.abs(np.asarray(mean) - closed_form(y, sd, inducing=twice)).max() < allowed
            assert (variance > 0).all()


@families
def test_large_counts(family):
    model = frozen(family, gpx.likelihoods.Poisson())
    for rate, best in (20, 521.587), (50, 627.674), (100, 710.880), (1000, 1002.629):
        y = np.round(rate * np.exp(0.3 * WAVE))
        assert fitted_loss(model, y) == pytest.approx(best, abs=1e-3)


@families
def test_separable_labels(family):
    def loss(variance):
        model = frozen(family, gpx.likelihoods.Bernoulli(), variance)
        return fitted_loss(model, X > 0, natgrad_lr=1)

    assert loss(25.0) == pytest.approx(11.349, abs=1e-3)
    assert loss(1e4) < 10


@families
def test_heavy_tails(family):
    model = frozen(family, gpx.likelihoods.StudentT(4.0, 0.1))
    for outlier, best in (0, -141.158), (10, 51.382):
        y = WAVE + 0.1 * NOISE
        y[::20] += outlier
        assert fitted_loss(model, y, natgrad_lr=1) == pytest.approx(best, abs=1e-3)


def test_batch_of_one():
    # With nothing else to learn, the families take the same steps.
    model = frozen(DUAL, gpx.likelihoods.Gaussian(0.1))
    loss = fitted_loss(model, WAVE + 0.1 * NOISE, natgrad_lr=None, batch_size=1, num_iters=30_000)
    assert loss == pytest.approx(-153.016, abs=0.3)
