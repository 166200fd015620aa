"""Every Gaussian family and loss reaches the optimum that a closed form or a brute force gives."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import (
    KEY,
    X,
    Y,
    dense_kl,
    design,
    fit,
    kl,
    linear_posterior,
    mean_field_gap,
    regression,
)
from numpyro import handlers, infer
from numpyro.infer import autoguide
from scipy.optimize import minimize

from numpyro_natgrad import ConvergenceWarning, NatGradSVI

POSITIVE = dist.constraints.positive
EXACT = linear_posterior(design(X), Y)


def linear(columns, y):
    w = numpyro.sample("w", dist.Normal(0, 10).expand([columns.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(columns @ w, 0.5), obs=y)


def raw_columns(seed, rows, dim):
    """Columns in different units, far from centred, and so nearly collinear."""
    rng = np.random.default_rng(seed)
    columns = (rng.standard_normal((rows, dim)) + 30) * 10 ** rng.uniform(-1, 3, dim)
    return columns, columns @ rng.standard_normal(dim) + 0.5 * rng.standard_normal(rows)


@pytest.mark.parametrize("dim", [6, 150])
def test_dense_and_diagonal_guides_on_raw_columns(dim):
    dense = NatGradSVI(linear, autoguide.AutoMultivariateNormal(linear))
    diagonal = NatGradSVI(linear, autoguide.AutoNormal(linear))
    for seed in range(3):
        data = raw_columns(seed, 500, dim)
        exact = linear_posterior(*data)
        result = dense.run(KEY, 100, *data, progress_bar=False)
        assert dense_kl(result.params, exact) < 1e-3
        params = diagonal.run(KEY, 5000, *data, progress_bar=False).params
        assert mean_field_gap(params["w_auto_loc"], params["w_auto_scale"], exact) < 0.1


@pytest.mark.parametrize("dim", [9, 150])
def test_a_low_rank_guide_recovers_a_posterior_in_its_family(dim):
    rng = np.random.default_rng(dim)
    scale, factor = 10 ** rng.uniform(-2, 2, dim), 3 * rng.standard_normal((dim, 2))
    mean, covariance = scale * 100, np.outer(scale, scale) * (np.eye(dim) + factor @ factor.T)
    precision = np.linalg.inv(covariance)

    def model():
        z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real_vector, (), (dim,)))
        numpyro.factor("density", -(z - mean) @ precision @ (z - mean) / 2)

    guide = autoguide.AutoLowRankMultivariateNormal(model, rank=3)
    params, report = fit(model, guide)
    fitted = guide.get_posterior(params)
    assert report.converged and kl(fitted.loc, fitted.scale_tril, mean, precision) < 0.1


@pytest.mark.parametrize(
    "family",
    [autoguide.AutoBatchedMultivariateNormal, autoguide.AutoBatchedLowRankMultivariateNormal],
)
def test_batched_guides_fit_each_row(family):
    ys = np.stack([Y, -Y, 30 * Y])

    def model():
        with numpyro.plate("series", 3):
            w = numpyro.sample("w", dist.Normal(0, 10).expand([2]).to_event(1))
            numpyro.sample("y", dist.Normal(w @ design(X + 1).T, 0.5).to_event(1), obs=ys)

    guide = family(model, batch_ndim=1)
    params, report = fit(model, guide)
    traced = handlers.trace(handlers.substitute(handlers.seed(guide, 0), params)).get_trace()
    fitted = traced["_auto_latent"]["fn"].base_dist
    fitted = getattr(fitted, "base_dist", fitted)
    assert report.converged and not report.optax
    for mean, root, y in zip(fitted.loc, fitted.scale_tril, ys, strict=True):
        assert kl(mean, root, *linear_posterior(design(X + 1), y)) < 0.01


COUNTS = np.array([0, 1, 0, 2, 1])


def counts_guide():
    scale = jnp.exp(numpyro.param("spread_log_scale", 0.0))
    numpyro.sample("spread", dist.LogNormal(numpyro.param("spread_loc", 0.0), scale))
    scale = jax.nn.softplus(numpyro.param("effect_free_scale", 0.0))
    numpyro.sample("effect", dist.Normal(numpyro.param("effect_loc", 0.0), scale))


def test_a_hand_written_guide_reaches_the_optimum_found_by_quadrature():
    def model():
        rate = numpyro.sample("spread", dist.Gamma(2, 1))
        effect = numpyro.sample("effect", dist.Laplace(0, 1))
        numpyro.sample("counts", dist.Poisson(rate * jnp.exp(effect)), obs=COUNTS)

    def loss(x):
        (m, n), (s, t) = x[:2], np.exp(x[2:])
        absolute = dist.FoldedDistribution(dist.Normal(n, t))
        grid = np.linspace(1e-9, 12, 4001)
        mean_absolute = np.trapezoid(grid * np.exp(absolute.log_prob(grid)), grid)
        rate = np.exp(m + s**2 / 2)
        energy = rate - 2 * m + mean_absolute + 5 * rate * np.exp(n + t**2 / 2) - 4 * (m + n)
        return energy - np.log(s * t)

    params, report = fit(model, counts_guide)
    scales = params["spread_log_scale"], np.log(jax.nn.softplus(params["effect_free_scale"]))
    found = np.array([params["spread_loc"], params["effect_loc"], *scales])
    assert report.converged and len(report.natural) == 4
    assert loss(found) - minimize(loss, np.zeros(4)).fun < 0.01


@pytest.mark.parametrize(
    "loss",
    [
        infer.Trace_ELBO(num_particles=3),
        infer.TraceMeanField_ELBO(),
        infer.TraceGraph_ELBO(),
        infer.RenyiELBO(alpha=0.5, num_particles=4),
    ],
    ids=lambda loss: type(loss).__name__,
)
def test_each_loss_finds_a_posterior_that_the_guide_can_match(loss):
    params, report = fit(regression, autoguide.AutoNormal(regression), X, 100 + Y, loss=loss)
    exact = linear_posterior(design(X), 100 + Y)
    assert report.converged and not report.optax
    assert mean_field_gap(params["w_auto_loc"], params["w_auto_scale"], exact) < 0.02


def test_the_renyi_bound_has_its_own_wider_optimum():
    loss = infer.RenyiELBO(num_particles=16)
    params, _ = fit(regression, autoguide.AutoNormal(regression), X + 2, Y, loss=loss)
    precision = linear_posterior(design(X + 2), Y)[1]
    assert (params["w_auto_scale"] > 1.5 * np.diag(precision) ** -0.5).all()


def test_enumeration_equals_summing_by_hand():
    y = np.array([-2.1, -1.9, 2.2, 1.8, 2.0, 0.3])

    def enumerated():
        means = numpyro.sample("means", dist.Normal(jnp.array([-2.0, 2.0]), 1).to_event(1))
        with numpyro.plate("rows", len(y)):
            which = numpyro.sample("which", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(means[which], 0.7), obs=y)

    def summed():
        means = numpyro.sample("means", dist.Normal(jnp.array([-2.0, 2.0]), 1).to_event(1))
        numpyro.factor("y", jax.nn.logsumexp(dist.Normal(means, 0.7).log_prob(y[:, None]), 1).sum())

    start = infer.init_to_mean
    hidden = handlers.block(handlers.seed(enumerated, 0), hide=["which"])
    loss = infer.TraceEnum_ELBO(max_plate_nesting=1)
    found, report = fit(enumerated, autoguide.AutoNormal(hidden, init_loc_fn=start), loss=loss)
    expected, _ = fit(summed, autoguide.AutoNormal(summed, init_loc_fn=start))
    assert report.converged
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=0.02)


def test_a_model_may_read_the_guides_parameters():
    def parameters():
        root = numpyro.param("root", jnp.eye(2), constraint=dist.constraints.lower_cholesky)
        return numpyro.param("loc", jnp.zeros(2)), root

    def model(columns, y):
        numpyro.sample("w", dist.Normal(0, 10).expand([2]).to_event(1))
        loc, root = parameters()
        squares = ((y - columns @ loc) ** 2).sum() + ((columns @ root) ** 2).sum()
        numpyro.factor("expected", -squares / (2 * 0.5**2))

    def guide(columns, y):
        loc, root = parameters()
        numpyro.sample("w", dist.MultivariateNormal(loc, scale_tril=root))

    options = {"natgrad_lr": 1.0}
    params, _ = fit(model, guide, design(X + 1), Y, steps=1, options=options)
    assert kl(params["loc"], params["root"], *linear_posterior(design(X + 1), Y)) < 1e-9


def test_scaled_and_masked_sites():
    y, kept = np.array([1.0, np.nan, 3.0]), np.array([True, False, True])

    def model():
        with numpyro.plate("rows", 3), handlers.mask(mask=kept), handlers.scale(scale=1e-3):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, 1)), 0.5), obs=y)

    def guide():
        loc = numpyro.param("loc", jnp.full(3, 7.0))
        scale = numpyro.param("scale", jnp.ones(3), constraint=POSITIVE)
        with numpyro.plate("rows", 3), handlers.mask(mask=kept), handlers.scale(scale=1e-3):
            numpyro.sample("z", dist.Normal(loc, scale))

    params, report = fit(model, guide)
    assert report.converged
    np.testing.assert_allclose(params["loc"], [0.8, 7, 2.4])
    np.testing.assert_allclose(params["scale"], [0.2**0.5, 1, 0.2**0.5])


def test_a_loss_that_cannot_work_is_refused_at_init():
    svi = NatGradSVI(
        regression, autoguide.AutoNormal(regression), None, infer.Trace_ELBO(sum_sites=False)
    )
    with pytest.raises(ValueError, match="sum_sites"):
        svi.init(KEY, X, Y)


def test_a_dense_guide_that_is_too_large_is_refused_at_init():
    def model():
        numpyro.sample("z", dist.Normal(0, 1).expand([200_000]).to_event(1))

    with pytest.raises(ValueError, match="AutoNormal or AutoLowRankMultivariateNormal"):
        NatGradSVI(model, autoguide.AutoMultivariateNormal(model)).init(KEY)


@pytest.mark.parametrize("family", [autoguide.AutoMultivariateNormal, autoguide.AutoNormal])
def test_an_improper_posterior_is_not_called_converged(family):
    def separable():
        slope = numpyro.sample("slope", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        numpyro.sample("y", dist.Bernoulli(logits=design(X) @ slope), obs=X > 0)

    def duplicated():
        w = numpyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        numpyro.sample("y", dist.Normal((w[0] + w[1]) * X, 0.5), obs=Y)

    for model in (separable, duplicated):
        with pytest.warns(ConvergenceWarning, match="improper"):
            params, _ = fit(model, family(model), steps=3000)
        assert all(np.isfinite(value).all() for value in params.values())


def test_float32_converges_or_asks_for_float64():
    x, y = X.astype(np.float32), Y.astype(np.float32)
    with jax.enable_x64(False):
        svi = NatGradSVI(regression, autoguide.AutoMultivariateNormal(regression))
        result = svi.run(KEY, 1000, x, y, progress_bar=False)
        assert result.params["auto_loc"].dtype == np.float32
        assert svi.report(result).converged and dense_kl(result.params, EXACT) < 1e-3
        with pytest.warns(ConvergenceWarning, match="float64 is needed"):
            result = svi.run(KEY, 1000, x, y + 1e6, progress_bar=False)
        assert all(np.isfinite(value).all() for value in result.params.values())


@pytest.mark.parametrize("family", [autoguide.AutoMultivariateNormal, autoguide.AutoNormal])
def test_latents_that_only_the_model_masks_do_not_spoil_the_rest(family):
    y, kept = np.array([1.0, np.nan, 3.0]), np.array([True, False, True])

    def model():
        with numpyro.plate("rows", 3), handlers.mask(mask=kept):
            numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal(0, 1)), 0.5), obs=y)

    guide = family(model)
    params, report = fit(model, guide)
    low, middle = guide.quantiles(params, [0.158655, 0.5])["z"]
    assert report.converged and np.isfinite(middle).all()
    np.testing.assert_allclose(middle[kept], [0.8, 2.4], atol=0.01)
    np.testing.assert_allclose((middle - low)[kept], 0.2**0.5, rtol=0.02)


def test_a_group_scale_does_not_collapse_on_the_way():
    rng = np.random.default_rng(0)
    group = rng.integers(300, size=6000)
    y = 40 + rng.normal(0, 0.3, 300)[group] + rng.standard_normal(6000)

    def model():
        centre = numpyro.sample("centre", dist.Normal(0, 100))
        spread, noise = numpyro.sample("scales", dist.HalfNormal(5).expand([2]).to_event(1))
        effects = numpyro.sample("effects", dist.Normal(centre, spread).expand([300]).to_event(1))
        numpyro.sample("y", dist.Normal(effects[group], noise), obs=y)

    svi = NatGradSVI(model, autoguide.AutoNormal(model))
    for seed in range(4):
        result = svi.run(jax.random.key(seed), 5000, progress_bar=False)
        np.testing.assert_allclose(svi.guide.median(result.params)["scales"], [0.3, 1], rtol=0.15)
