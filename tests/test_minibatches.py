"""Subsampled plates, with global and local latents, and batches that the caller feeds in."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import KEY, dense_kl, design, fit, linear_posterior, mean_field_gap, regression
from numpyro import handlers
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from numpyro_natgrad import NatGradSVI
from numpyro_natgrad.subsampling import Anchor, Plate

RNG = np.random.default_rng(0)
X = RNG.normal(50, 10, 5003)
Y = 1 + 2 * X + 0.5 * RNG.standard_normal(5003)
EXACT = linear_posterior(design(X), Y)


def test_every_row_is_equally_likely_and_none_comes_twice():
    rows = np.asarray(jax.vmap(Plate("rows", 7, 3).draw)(jax.random.split(KEY, 20_000)))
    np.testing.assert_allclose(np.bincount(rows.ravel()) / len(rows), 3 / 7, atol=0.015)
    assert (np.diff(np.sort(rows), axis=1) > 0).all()


def test_an_anchor_knows_the_full_gradient_when_batches_do_not_divide_the_rows():
    def energy(w, rows):
        return w**2 + len(X) * (jnp.asarray(X)[rows["rows"]] * w).mean()

    anchor = Anchor.at(jnp.array(3.0), energy, Plate("rows", len(X), 100), forward=False)
    np.testing.assert_allclose([anchor.energy, anchor.gradient], [9 + 3 * X.sum(), 6 + X.sum()])


@pytest.fixture(scope="module")
def subsampled():
    return NatGradSVI(regression, AutoMultivariateNormal(regression), batch=50)


def test_a_dense_guide_reaches_the_full_data_posterior(subsampled):
    result = subsampled.run(KEY, 5000, X, Y, progress_bar=False)
    assert subsampled.report(result).converged and dense_kl(result.params, EXACT) < 0.02
    again = subsampled.run(KEY, 5000, X, -Y, init_state=result.state, progress_bar=False)
    assert dense_kl(again.params, linear_posterior(design(X), -Y)) < 0.02


@pytest.mark.filterwarnings("ignore::numpyro_natgrad.ConvergenceWarning")
def test_two_runs_equal_one(subsampled):
    whole = subsampled.run(KEY, 30, X, Y, progress_bar=False)
    first = subsampled.run(KEY, 15, X, Y, progress_bar=False)
    second = subsampled.run(KEY, 15, X, Y, init_state=first.state, progress_bar=False)
    np.testing.assert_array_equal(np.append(first.losses, second.losses), whole.losses)


def test_a_bad_row_is_named_though_most_batches_miss_it(subsampled):
    with pytest.raises(ValueError, match=r"site 'y'.*row 4321"):
        subsampled.run(KEY, 500, X, np.where(np.arange(len(Y)) == 4321, np.nan, Y))


def test_a_diagonal_guide_reaches_the_full_data_optimum():
    params, report = fit(regression, AutoNormal(regression), X, Y, batch=50)
    assert report.converged
    assert mean_field_gap(params["w_auto_loc"], params["w_auto_scale"], EXACT) < 0.02


def test_batches_fed_to_update_give_the_full_data_posterior():
    def model(x, y):
        w = numpyro.sample("w", dist.Normal(0, 10).expand([2]).to_event(1))
        with handlers.scale(scale=len(X) / len(x)):
            numpyro.sample("y", dist.Normal(w[0] + w[1] * x, 0.5), obs=y)

    svi = NatGradSVI(model, AutoMultivariateNormal(model))
    rows = np.random.default_rng(1).integers(len(X), size=(3000, 250))
    state = svi.init(KEY, X[rows[0]], Y[rows[0]])
    state, _ = jax.lax.scan(lambda s, batch: svi.update(s, *batch), state, (X[rows], Y[rows]))
    assert dense_kl(svi.get_params(state), EXACT) < 0.1


def local_model(y, batch):
    with numpyro.plate("rows", len(y), subsample_size=batch):
        z = numpyro.sample("z", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(z, 0.5), obs=numpyro.subsample(y, event_dim=0))


def test_local_latents_converge_and_rows_outside_the_batch_stay():
    y = np.linspace(-3, 3, 20)
    svi = NatGradSVI(local_model, AutoNormal(local_model), batch=5)
    state = svi.init(KEY, y)
    for _ in range(3):
        before = svi.get_params(state)["z_auto_loc"]
        state, _ = svi.update(state, y)
        assert 0 < (svi.get_params(state)["z_auto_loc"] != before).sum() <= 5
    result = svi.run(KEY, 2000, y, progress_bar=False)
    assert svi.report(result).converged
    np.testing.assert_allclose(result.params["z_auto_loc"], 0.8 * y, atol=1e-6)
    np.testing.assert_allclose(result.params["z_auto_scale"], 0.2**0.5, rtol=1e-6)


@pytest.mark.parametrize(("rows", "batch"), [(40, 10), (1000, 100)])
def test_local_and_global_latents_together(rows, batch):
    y = np.random.default_rng(2).normal(30, 1.5, rows)

    def model():
        centre = numpyro.sample("centre", dist.Normal(0, 100))
        with numpyro.plate("rows", rows, subsample_size=batch):
            z = numpyro.sample("z", dist.Normal(centre, 1))
            numpyro.sample("y", dist.Normal(z, 1), obs=numpyro.subsample(y, event_dim=0))

    precision = np.diag(np.append(rows + 1e-4, np.full(rows, 2.0)))
    precision[0, 1:] = precision[1:, 0] = -1
    exact = np.linalg.solve(precision, np.append(0, y)), precision
    params, report = fit(model, AutoNormal(model), steps=20_000)
    mean, scale = (
        np.append(params[f"centre_auto_{part}"], params[f"z_auto_{part}"])
        for part in ("loc", "scale")
    )
    assert report.converged and mean_field_gap(mean, scale, exact) < max(0.05, 0.001 * rows)


def test_other_noise_in_a_batch_rules_the_anchor_out(subsampled):
    def model(x, y):
        w = numpyro.sample("w", dist.Normal(0, 10))
        with numpyro.plate("rows", len(x), subsample_size=50) as rows:
            kept = jax.random.bernoulli(numpyro.prng_key(), 0.9, rows.shape)
            numpyro.sample("y", dist.Normal(w * x[rows] * kept, 1), obs=y[rows])

    def guide(x, y):
        numpyro.sample("w", dist.Normal(numpyro.param("m", 0.0), jnp.exp(numpyro.param("s", 0.0))))

    assert subsampled.init(KEY, X, Y).anchor is not None
    assert NatGradSVI(model, guide).init(KEY, X, Y).anchor is None
