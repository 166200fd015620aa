"""Parameters outside Gaussian sites: the order of the steps, freezing, and the joint optimum."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from flax import linen
from models import KEY, X, Y, design, fit, linear_posterior, regression
from numpyro import handlers
from numpyro.contrib.module import flax_module
from numpyro.infer.autoguide import AutoDelta, AutoGuideList, AutoMultivariateNormal, AutoNormal
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

from numpyro_natgrad import ConvergenceWarning, NatGradSVI

POSITIVE = dist.constraints.positive


def empirical_bayes(x, y):
    noise = numpyro.param("noise", 1.0, constraint=POSITIVE)
    spread = numpyro.param("spread", 1.0, constraint=POSITIVE)
    w = numpyro.sample("w", dist.Normal(0, spread).expand([2]).to_event(1))
    numpyro.sample("y", dist.Normal(w[0] + w[1] * x, noise), obs=y)


def negative_evidence(y, noise, spread):
    covariance = spread**2 * design(X) @ design(X).T + noise**2 * np.eye(len(X))
    return -multivariate_normal(cov=covariance).logpdf(y)


def evidence_gap(params, y):
    start = np.log([y.std(), y.std()])
    best = minimize(lambda free: negative_evidence(y, *np.exp(free)), start).fun
    return negative_evidence(y, float(params["noise"]), float(params["spread"])) - best


@pytest.mark.parametrize("optim", [None, optax.adam(0.01)], ids=["default", "adam"])
def test_the_joint_optimum_is_reached_before_the_stop(optim):
    svi = NatGradSVI(empirical_bayes, AutoMultivariateNormal(empirical_bayes), optim)
    for unit in (1.0, 1e3, 1e-3) if optim is None else (1.0, 3.0):
        result = svi.run(KEY, 20_000, X, unit * Y, progress_bar=False)
        report = svi.report(result)
        assert report.converged and set(report.optax) == {"noise", "spread"}
        assert evidence_gap(result.params, unit * Y) < 0.03


def test_a_slow_optimiser_is_not_called_converged():
    guide = AutoMultivariateNormal(empirical_bayes)
    with pytest.warns(ConvergenceWarning, match="Optax parameters"):
        _, report = fit(empirical_bayes, guide, X, Y, optim=optax.adam(1e-5), steps=1000)
    assert report.steps == 1000


def test_the_default_optimiser_fits_correlated_weights_in_raw_units():
    rng = np.random.default_rng(1)
    height = rng.normal(170, 10, 200)
    income = -40_000 + 400 * height + rng.normal(0, 3000, 200)

    def model():
        line = numpyro.param("intercept", 0.0) + numpyro.param("slope", 0.0) * height
        effect = numpyro.sample("effect", dist.Normal(0, 100))
        numpyro.sample("income", dist.Normal(line + effect, 3000), obs=income)

    params, report = fit(model, AutoNormal(model), steps=50_000)
    mean, precision = linear_posterior(design(height), income, 3000, 1e12)
    error = np.array([params["intercept"], params["slope"]]) - mean
    assert report.converged and error @ precision @ error / 2 < 0.05


def test_optax_steps_on_the_updated_gaussian():
    def model(y):
        z = numpyro.sample("z", dist.Normal(numpyro.param("centre", 0.0), 1))
        numpyro.sample("y", dist.Normal(z, 1), obs=y)

    svi = NatGradSVI(model, AutoNormal(model), optax.sgd(0.1), natgrad_lr=1.0)
    state, _ = svi.update(svi.init(KEY, 6.0), 6.0)
    params = svi.get_params(state)
    np.testing.assert_allclose([params["z_auto_loc"], params["centre"]], [3, 0.3])


@pytest.mark.filterwarnings("ignore::numpyro_natgrad.ConvergenceWarning")
def test_an_optimiser_with_labels_freezes_a_gaussian_site():
    labels = {"w_auto_loc": "learn", "w_auto_scale": "freeze"}
    optim = optax.partition({"learn": optax.adam(0.1), "freeze": optax.set_to_zero()}, labels)
    params, report = fit(regression, AutoNormal(regression), X, Y, optim=optim, steps=300)
    assert not report.natural and "freezes" in report.optax["w_auto_scale"]
    np.testing.assert_allclose(params["w_auto_scale"], 0.1)
    np.testing.assert_allclose(params["w_auto_loc"], linear_posterior(design(X), Y)[0], atol=0.2)


def test_frozen_model_parameters_leave_the_gaussian_natural():
    guide = AutoNormal(empirical_bayes)
    params, report = fit(empirical_bayes, guide, X, Y, optim=optax.set_to_zero())
    assert report.converged and params["noise"] == 1
    np.testing.assert_allclose(params["w_auto_loc"], linear_posterior(design(X), Y, 1, 1)[0])


def test_a_guide_list_mixes_gaussian_and_other_parts():
    def model(x, y):
        noise = numpyro.sample("noise", dist.ImproperUniform(POSITIVE, (), ()))
        w = numpyro.sample("w", dist.Normal(0, 10).expand([2]).to_event(1))
        numpyro.sample("y", dist.Normal(w[0] + w[1] * x, noise), obs=y)

    known = handlers.substitute(model, {"noise": 1.0}), handlers.seed(model, 0)
    guide = AutoGuideList(model)
    guide.append(AutoMultivariateNormal(handlers.block(known[0], hide=["noise"])))
    point = numpyro.infer.init_to_value(values={"noise": 1.0})
    guide.append(AutoDelta(handlers.block(known[1], hide=["w"]), init_loc_fn=point))
    params, report = fit(model, guide, X, Y)
    best = minimize(lambda free: negative_evidence(Y, np.exp(free[0]), 10), [0.0])
    assert report.converged and list(report.optax) == ["noise_auto_loc"]
    assert negative_evidence(Y, float(params["noise_auto_loc"]), 10) - best.fun < 0.02


def test_a_noisy_site_beside_a_gaussian_one():
    def model(y, counts):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, 1)), 0.5), obs=y)
        numpyro.sample("counts", dist.Poisson(numpyro.sample("rate", dist.Gamma(2, 1))), obs=counts)

    def guide(y, counts):
        scale = numpyro.param("scale", 1.0, constraint=POSITIVE)
        numpyro.sample("z", dist.Normal(numpyro.param("loc", 0.0), scale))
        shape = numpyro.param("shape", 1.0, constraint=POSITIVE)
        mean = numpyro.param("mean", 1.0, constraint=POSITIVE)
        numpyro.sample("rate", dist.Gamma(shape, shape / mean))

    params, report = fit(model, guide, 10.0, jnp.array([3, 5, 4, 6]), steps=20_000)
    fitted = dist.Gamma(params["shape"], params["shape"] / params["mean"])
    assert report.converged and dist.kl_divergence(fitted, dist.Gamma(20.0, 5.0)) < 0.1
    np.testing.assert_allclose([params["loc"], params["scale"]], [8, 0.2**0.5])


@pytest.mark.filterwarnings("ignore::numpyro_natgrad.ConvergenceWarning")
def test_a_network_and_mutable_state():
    features = linen.Sequential([linen.Dense(8), jax.nn.tanh])
    target = np.sin(4 * X)

    def model(x, y):
        calls = numpyro.primitives.mutable("calls", {"count": jnp.zeros(())})
        calls["count"] += 1
        hidden = flax_module("net", features, input_shape=(1, 1))(x[:, None])
        w = numpyro.sample("w", dist.Normal(0, 3).expand([8]).to_event(1))
        numpyro.sample("y", dist.Normal(numpyro.deterministic("f", hidden @ w), 0.1), obs=y)

    def guide(x, y):
        root = numpyro.param("root", jnp.eye(8), constraint=dist.constraints.lower_cholesky)
        numpyro.sample(
            "w", dist.MultivariateNormal(numpyro.param("loc", jnp.zeros(8)), None, None, root)
        )

    svi = NatGradSVI(model, guide)
    result = svi.run(KEY, 300, X, target, progress_bar=False)
    hidden = features.apply({"params": result.params["net$params"]}, X[:, None])
    assert np.abs(hidden @ result.params["loc"] - target).max() < 0.1
    assert result.state.mutable_state["calls"]["count"] == 1 + svi.report(result).steps


@pytest.mark.parametrize(
    "optim",
    [optax.MultiSteps(optax.adam(0.05), 64), optax.adam(optax.cosine_decay_schedule(1e-3, 20))],
    ids=["accumulating", "decayed"],
)
def test_an_optimiser_that_pauses_is_not_taken_for_settled(optim):
    optim = optax.GradientTransformation(optim.init, optim.update)
    with pytest.warns(ConvergenceWarning, match="Optax parameters"):
        fit(empirical_bayes, AutoNormal(empirical_bayes), X, Y, optim=optim, steps=200)


def test_a_point_estimate_on_raw_data_converges_by_default():
    x = 170 + 10 * X
    params, report = fit(regression, AutoDelta(regression), x, Y, steps=300)
    assert report.converged
    np.testing.assert_allclose(params["w_auto_loc"], linear_posterior(design(x), Y)[0], rtol=1e-5)


def test_the_default_optimiser_fits_a_non_centred_model():
    rng = np.random.default_rng(3)
    group = rng.integers(20, size=400)
    y = 300 + 40 * rng.standard_normal(20)[group] + 10 * rng.standard_normal(400)

    def model():
        spread, noise = numpyro.param("scales", jnp.ones(2), constraint=POSITIVE)
        effects = numpyro.sample("effects", dist.Normal(0, 1).expand([20]).to_event(1))
        mean = numpyro.param("centre", 0.0) + spread * effects[group]
        numpyro.sample("y", dist.Normal(mean, noise), obs=y)

    def loss(x):
        covariance = x[1] ** 2 * (group[:, None] == group) + x[2] ** 2 * np.eye(400)
        return -dist.MultivariateNormal(x[0], covariance).log_prob(y)

    params, report = fit(model, AutoMultivariateNormal(model))
    best = minimize(loss, np.array([300.0, 40, 10]), jac=jax.grad(loss)).fun
    assert report.converged and loss(np.append(params["centre"], params["scales"])) - best < 0.03
