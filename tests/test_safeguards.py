"""What the safeguards must do, and what they must leave alone."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.autoguide import AutoMultivariateNormal
from scipy.optimize import minimize
from scipy.special import log_expit

from numpyro_natgrad import NatGradSVI

KEY = jax.random.key(0)


def test_a_start_walled_in_by_a_saturated_link_is_left():
    x = np.linspace(-800, 800, 400)
    y = np.random.default_rng(0).random(400) < jax.nn.sigmoid(0.003 * x)

    def model():
        chance = jax.nn.sigmoid(numpyro.sample("slope", dist.Normal()) * x)
        numpyro.factor("y", jnp.log(jnp.where(y, chance, 1 - chance)).sum())

    guide = AutoMultivariateNormal(model, init_loc_fn=numpyro.infer.init_to_feasible)
    start = {"auto_loc": np.array([1.5])}
    result = NatGradSVI(model, guide).run(KEY, 500, progress_bar=False, init_params=start)
    mode = minimize(lambda b: -log_expit(1e-3 * b * x * (2 * y - 1)).sum(), 1.0).x * 1e-3
    np.testing.assert_allclose(result.params["auto_loc"], mode, rtol=0.02)


def counts(x, y):
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([2]).to_event(1))
    numpyro.sample("y", dist.Poisson(jnp.exp(beta[0] + beta[1] * x)), obs=y)


def test_one_overflowing_batch_moves_nothing():
    x = np.linspace(-1, 1, 30)
    y = np.exp(3 + x).round()
    svi = NatGradSVI(counts, AutoMultivariateNormal(counts), natgrad_lr=0.5)
    state = svi.init(KEY, x, y)
    for _ in range(80):
        state, _ = svi.update(state, x, y)
    after, _ = svi.update(state, np.append(9999, x[1:]), y)
    np.testing.assert_allclose(state.params["auto_loc"], [3, 1], atol=0.02)
    jax.tree.map(np.testing.assert_array_equal, after.params, state.params)


def test_new_data_after_an_exact_fit_are_no_spike():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()), 0.5), obs=y)

    svi = NatGradSVI(model, AutoMultivariateNormal(model))
    state = svi.init(KEY, 0.0)
    for y in [1.0] * 100 + [10.0] * 15:
        state, _ = svi.update(state, y)
    assert state.params["auto_loc"].item() == pytest.approx(8, abs=0.01)
