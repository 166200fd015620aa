"""AutoHierarchicalNormal, against closed forms, quadrature and NumPyro's own estimates."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import transforms
from numpyro.infer import SVI, Predictive, RenyiELBO, Trace_ELBO, TraceMeanField_ELBO
from scipy import stats

from numpyro_natgrad import AutoHierarchicalNormal, NatGradSVI
from numpyro_natgrad.geometry import small

KEY = jax.random.key(0)
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # Rubin's (1981) eight schools
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def schools(y=None):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("schools", 8):
        theta = sample("theta", dist.Normal(mu, tau))
        numpyro.deterministic("excess", theta - mu)
        sample("y", dist.Normal(theta, ERRORS), obs=y)


def fit(model, *args, guide=None, steps=2000, **options):
    svi = NatGradSVI(model, guide or AutoHierarchicalNormal(model), **options)
    return svi, svi.run(KEY, steps, *args, progress_bar=False)


def loss_of(svi, params, *args, particles=4000):
    elbo = Trace_ELBO(particles)
    return jax.jit(lambda params: elbo.loss(KEY, params, svi.model, svi.guide, *args))(params)


def set_up(model, *args, **options):
    guide = AutoHierarchicalNormal(model, **options)
    jax.eval_shape(lambda: handlers.seed(guide, 0)(*args))
    return guide


@pytest.fixture(scope="module")
def schools_fit():
    return fit(schools, EFFECTS)


def schools_evidence():
    tau = np.exp(np.linspace(-12, 8, 4001))
    marginals = [stats.multivariate_normal(cov=25 + np.diag(t**2 + ERRORS**2)) for t in tau[::10]]
    density = [m.pdf(EFFECTS) for m in marginals] * stats.halfcauchy(scale=5).pdf(tau[::10])
    return np.log(np.trapezoid(density * tau[::10], np.log(tau[::10])))


def test_the_funnel_is_followed(schools_fit):
    svi, result = schools_fit
    assert not svi.report(result).optax
    # The best dense Gaussian is 1.3 nats from the evidence.
    assert 0 < loss_of(svi, result.params, EFFECTS, particles=20_000) + schools_evidence() < 0.13


def test_summaries_agree_with_the_guides_draws(schools_fit):
    svi, result = schools_fit
    guide, levels = svi.guide, [0.05, 0.5, 0.95]
    draws = guide.sample_posterior(KEY, result.params, sample_shape=(200, 200))
    assert draws["theta"].shape == (200, 200, 8)
    np.testing.assert_allclose(draws["excess"], draws["theta"] - draws["mu"][..., None], atol=1e-9)
    for name, found in guide.quantiles(result.params, levels).items():
        below = (draws[name][:, :, None] < found).mean((0, 1))
        np.testing.assert_allclose(below.T, np.broadcast_to(levels, below.T.shape), atol=0.012)
    median = guide.median(result.params)
    np.testing.assert_allclose(median["theta"], np.median(draws["theta"], (0, 1)), atol=0.15)


def test_predictive_arviz_and_diagnose(schools_fit):
    svi, result = schools_fit
    predicted = Predictive(schools, guide=svi.guide, params=result.params, num_samples=2000)(KEY)
    data = svi.to_arviz(KEY, result, EFFECTS, num_samples=2000)
    assert set(data.posterior.data_vars) == {"mu", "tau", "theta", "excess"}
    np.testing.assert_allclose(
        predicted["y"].mean(0), data.posterior["theta"][0].mean("draw"), atol=1.5
    )
    assert svi.diagnose(KEY, result, EFFECTS).efficiency > 0.3


def test_plain_svi_fits_it_and_takes_its_parameters(schools_fit):
    natural, result = schools_fit
    schedule = optax.cosine_decay_schedule(0.05, 4000)
    svi = SVI(schools, natural.guide, optax.adam(schedule), Trace_ELBO(8))
    params = svi.run(KEY, 4000, EFFECTS, progress_bar=False).params
    assert loss_of(natural, params, EFFECTS) + schools_evidence() < 0.3
    resumed = svi.get_params(svi.init(KEY, EFFECTS, init_params=result.params))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), resumed, result.params)


def linear_data(groups=12, rows=60):
    """Unscaled, with a group that has no rows."""
    rng = np.random.default_rng(0)
    group, x = rng.integers(1, groups, rows), rng.normal(50, 5, rows)
    return group, x, rng.normal(size=groups), 100 + 0.5 * x + rng.normal(0, 3, rows)


def intercept_and_slope(group, x, level, y):
    beta = sample("beta", dist.Normal(0, 100).expand([3]).to_event(1))
    with plate("groups", len(level)):
        intercept = sample("intercept", dist.Normal(beta[0] + beta[1] * level, 2.0))
        slope = sample("slope", dist.Normal(beta[2] + 0.01 * intercept, 0.1))
    sample("y", dist.Normal(intercept[group] + slope[group] * x, 3.0), obs=y)


def linear_evidence(group, x, level, y):
    rows = np.eye(len(level))[group]
    through_intercept = rows * (1 + 0.01 * x[:, None])
    shared = through_intercept @ np.column_stack([np.ones_like(level), level])
    root = np.column_stack([100 * shared, 100 * x, 2 * through_intercept, 0.1 * rows * x[:, None]])
    return stats.multivariate_normal(cov=root @ root.T + 9 * np.eye(len(y))).logpdf(y)


def test_a_linear_model_is_exact_and_new_data_are_used():
    data = linear_data()
    svi, result = fit(intercept_and_slope, *data)
    assert svi.guide.group_sites == ("intercept", "slope")
    assert svi.report(result).steps < 40
    assert loss_of(svi, result.params, *data) == pytest.approx(-linear_evidence(*data), abs=2e-3)
    assert np.linalg.eigvalsh(result.params["auto_group_precision"]).min() > 0

    other = (*data[:2], 30 * data[2][::-1], data[3])
    result = svi.run(KEY, 2000, *other, progress_bar=False)
    assert result.losses[-1] == pytest.approx(-linear_evidence(*other), abs=0.02)
    svi.evaluate(result.state, *data)
    copy = pickle.loads(pickle.dumps(svi.guide))
    given, remembered = svi.guide.median(result.params, *other), copy.median(result.params)
    np.testing.assert_allclose(remembered["intercept"], given["intercept"])
    np.testing.assert_allclose(given["intercept"], result.params["auto_group_loc"][:, 0], atol=0.01)


PRIORS = {
    "lognormal": lambda m, s: dist.LogNormal(m, s).to_event(1),
    "affine": lambda m, s: dist.TransformedDistribution(
        dist.Normal(jnp.zeros(2), 1).to_event(1),
        [transforms.AffineTransform(m, s), transforms.SigmoidTransform()],
    ),
    "correlated": lambda m, s: dist.MultivariateNormal(m, s**2 * (np.eye(2) + 0.8)),
}


@pytest.mark.parametrize("name", PRIORS)
def test_with_no_site_the_conditional_is_the_prior(name):
    def model():
        loc, scale = (
            sample("m", dist.Normal(jnp.zeros(2)).to_event(1)),
            sample("s", dist.LogNormal()),
        )
        with plate("groups", 5, dim=-2):
            sample("u", PRIORS[name](loc, scale))

    params = {
        "auto_loc": jnp.zeros(3),
        "auto_scale_tril": jnp.eye(3),
        "auto_group_loc": jnp.ones((5, 2)),
        "auto_group_precision": jnp.zeros((5, 2, 2)),
        "auto_group_tilt": jnp.zeros((5, 2, 4)),
    }
    svi = NatGradSVI(model, AutoHierarchicalNormal(model))
    svi.init(KEY)
    assert loss_of(svi, params, particles=10) == pytest.approx(0, abs=1e-6)


def test_the_fit_is_stationary_for_numpyros_own_gradient():
    """A heavy-tailed prior, a learnt parameter and counts: nothing here is conjugate."""
    counts = np.random.default_rng(1).poisson([[1], [3], [20], [0.2], [5], [2]], (6, 3))

    def model():
        loc, scale = numpyro.param("loc", 0.0), sample("scale", dist.HalfNormal(2))
        with plate("groups", 6):
            u = sample("u", dist.Normal(loc, scale)) + sample("v", dist.StudentT(4, 0, 0.2))
        sample("y", dist.Poisson(jnp.exp(u)[:, None]).to_event(2), obs=counts)

    svi, result = fit(model, steps=20_000)
    assert svi.report(result).optax == {"loc": "a model parameter"}
    adam = SVI(
        model, svi.guide, optax.adam(optax.cosine_decay_schedule(0.01, 1500)), Trace_ELBO(64)
    )
    polished = adam.run(KEY, 1500, init_params=result.params, progress_bar=False).params
    assert loss_of(svi, result.params) < loss_of(svi, polished) + 0.04


def test_subsampled_groups_reach_the_full_fit():
    y = np.random.default_rng(0).normal(5, 2, 60)

    def model(batch):
        mu = sample("mu", dist.Normal(0, 10))
        with plate("groups", 60, subsample_size=batch) as rows:
            sample("y", dist.Normal(sample("u", dist.Normal(mu, 1.5)), 1), obs=jnp.asarray(y)[rows])

    svi, result = fit(model, 20, steps=20_000)
    precision = 0.01 + 60 / 3.25
    mu = y.sum() / 3.25 / precision
    median = svi.guide.median(result.params)
    assert median["mu"] == pytest.approx(mu, abs=0.2 * precision**-0.5)
    assert result.params["auto_scale_tril"].item() == pytest.approx(precision**-0.5, rel=0.05)
    np.testing.assert_allclose(median["u"], (2.25 * y + mu) / 3.25, atol=0.03)
    assert svi.to_arviz(KEY, result, 20, num_samples=10).posterior["u"].shape == (1, 10, 60)


def test_subsampled_rows():
    group, _, level, y = map(jnp.asarray, linear_data(rows=600))

    def model(batch):
        mu = sample("mu", dist.Normal(0, 200))
        with plate("groups", len(level)):
            u = sample("u", dist.Normal(mu, 2.0))
        with plate("rows", len(y), subsample_size=batch) as rows:
            sample("y", dist.Normal(u[group[rows]], 4.0), obs=y[rows])

    svi, result = fit(model, 300, steps=50_000)
    covariance = 200**2 + 4 * (group[:, None] == group) + 16 * np.eye(len(y))
    evidence = stats.multivariate_normal(cov=covariance).logpdf(y)
    assert loss_of(svi, result.params, None, particles=200) + evidence < 0.05


@pytest.mark.parametrize(
    "options",
    [{"natgrad_lr": 0.5, "rule": "retraction"}, {"method": "dual", "loss": TraceMeanField_ELBO()}],
)
def test_no_globals_with_other_settings(options):
    y = np.linspace(-3, 3, 6)

    def model():
        with plate("groups", 6):
            sample("y", dist.Normal(sample("z", dist.Normal()), 0.5), obs=y)

    svi, result = fit(model, steps=300, **options)
    low, middle = svi.guide.quantiles(result.params, [stats.norm.cdf(-1), 0.5])["z"]
    np.testing.assert_allclose([middle, middle - low], [0.8 * y, [0.2**0.5] * 6], atol=0.01)


def crossed(y, pairs=False):
    with plate("people", 9):
        people = sample("person", dist.Normal())
    with plate("items", 4):
        items = sample("item", dist.Normal())
    mean = people[:, None] + items
    sample("y", dist.Normal(mean - pairs * jnp.roll(people, 1)[:, None]).to_event(2), obs=y)


def test_groups_are_found_or_named():
    y = np.ones((9, 4))
    assert set_up(crossed, y).group_sites == ("person",)
    assert set_up(crossed, y, groups="items").group_sites == ("item",)
    assert set_up(crossed, y, True).group_sites == ("item",)
    with pytest.raises(ValueError, match="groups of site 'person' are not independent"):
        set_up(crossed, y, True, groups="person")
    with pytest.raises(ValueError, match="'persons', which is neither a plate"):
        set_up(crossed, y, groups="persons")
    with pytest.raises(ValueError, match="different numbers of groups"):
        set_up(crossed, y, groups=["people", "items"])


def test_coefficients_in_a_plate_are_not_groups_whatever_the_datas_type():
    import pandas as pd

    x = pd.Series(np.linspace(1990, 2020, 30))

    def model(x, y):
        with plate("columns", 2):
            beta = sample("beta", dist.Normal(0, 1000))
        sample("y", dist.Normal(beta[0] + beta[1] * x, 1), obs=y)

    svi, result = fit(model, x, 3 + 0.5 * x)
    assert svi.guide.group_sites == ()
    assert svi.guide.median(result.params)["beta"][1] == pytest.approx(0.5, abs=1e-3)


@pytest.mark.parametrize("offset", [2e4, 1e9])
def test_large_data_do_not_hide_a_dependence_in_float32(offset):
    x = np.random.default_rng(0).standard_normal((20, 3)).astype(np.float32)

    def model():
        with plate("columns", 3):
            beta = sample("beta", dist.Normal(0, offset))
        sample("y", dist.Normal(jnp.dot(x, beta), offset), obs=jnp.full(20, offset))

    with jax.enable_x64(False):
        assert set_up(model).group_sites == ()


def test_a_flat_prior_a_scan_and_the_guides_own_plates():
    y = jnp.linspace(-30, 30, 6)

    def model():
        def drift(state, _):
            return sample("walk", dist.Normal(state)), None

        end, _ = scan(drift, 0.0, None, length=2)
        with plate("groups", 6) as rows:
            sample("u", dist.Normal(end))
            sample("y", dist.Normal(sample("v", dist.Normal().mask(False)), 10), obs=y[rows])

    guide = AutoHierarchicalNormal(model, create_plates=lambda: plate("groups", 6, 3))
    _, result = fit(model, guide=guide)
    assert Predictive(guide, params=result.params, num_samples=1)(KEY)["u"].shape == (1, 3)
    assert result.losses[-1] == pytest.approx(0, abs=0.05)  # the evidence is 1
    np.testing.assert_allclose(result.params["auto_group_precision"][:, 0, 0], 0, atol=0.02)
    np.testing.assert_allclose(result.params["auto_group_precision"][:, 1, 1], 0.01, rtol=0.02)


def test_groups_are_not_guessed_from_hidden_data():
    group, *rest = linear_data()
    svi = NatGradSVI(intercept_and_slope, AutoHierarchicalNormal(intercept_and_slope))
    with pytest.raises(ValueError, match="which jit and vmap hide"):
        jax.vmap(lambda group: svi.init(KEY, group, *rest))(group[None])


def test_too_many_pairs_are_refused():
    def model():
        sample("beta", dist.Normal().expand([300]).to_event(1))
        with plate("groups", 100_000):
            sample("u", dist.Normal())

    with pytest.raises(ValueError, match=r"100,000 group latents.*300 globals.*Use AutoNormal"):
        set_up(model)


def test_other_losses_are_refused():
    with pytest.raises(ValueError, match="needs an ordinary ELBO, not RenyiELBO"):
        NatGradSVI(schools, AutoHierarchicalNormal(schools), loss=RenyiELBO()).init(KEY, EFFECTS)


@pytest.mark.parametrize("width", [1, 2, 3, 5])
def test_small_linear_algebra(width):
    root = np.random.default_rng(width).standard_normal((7, width, width + 2))
    matrix = root @ root.mT
    lower = small.cholesky(jnp.asarray(matrix))
    np.testing.assert_allclose(lower, np.linalg.cholesky(matrix), atol=1e-10)
    identity = np.broadcast_to(np.eye(width), matrix.shape)
    np.testing.assert_allclose(
        small.sandwich(small.invert_lower(lower), matrix), identity, atol=1e-9
    )
