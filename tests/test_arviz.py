"""`to_arviz`: its groups against direct computations, and ArviZ's own functions on them."""

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from models import KEY, X, Y, design, linear_posterior
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import TraceEnum_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from scipy import stats

from numpyro_natgrad import NatGradSVI

matplotlib.use("Agg")
IS_OLD = az.__version__.startswith("0.")
SHIFTED = X + 2  # correlates the weights
EXACT = linear_posterior(design(SHIFTED), Y)
NEW = np.linspace(3, 4, 7)


def line(x, y=None, *, noise, batch=None):
    with numpyro.plate("terms", 2):
        w = numpyro.sample("w", dist.Normal(0, 10))
    with numpyro.plate("rows", len(x), subsample_size=batch) as rows:
        mean = numpyro.deterministic("mean", w[0] + w[1] * jnp.asarray(x)[rows])
        numpyro.sample("y", dist.Normal(mean, noise), obs=None if y is None else y[rows])


@pytest.fixture(scope="module")
def export():
    svi = NatGradSVI(line, AutoMultivariateNormal(line), noise=0.5)
    result = svi.run(KEY, 100, SHIFTED, y=Y, progress_bar=False)
    return lambda key=KEY, **options: svi.to_arviz(key, result, SHIFTED, y=Y, **options)


@pytest.fixture(scope="module")
def idata(export):
    return export(coords={"terms": ["intercept", "slope"]})


def values(idata, group, name):
    return idata[group][name].to_numpy()[0]


def test_the_groups_equal_direct_computations(idata):
    assert isinstance(idata, az.InferenceData) if IS_OLD else type(idata).__name__ == "DataTree"
    assert list(idata["posterior"].data_vars) == ["w", "mean"]
    assert dict(idata["posterior"].sizes) == {"chain": 1, "draw": 1000, "terms": 2, "rows": 100}
    w = values(idata, "posterior", "w")
    mean = w @ design(SHIFTED).T
    np.testing.assert_allclose(values(idata, "posterior", "mean"), mean, atol=1e-12)
    pointwise = stats.norm.logpdf(Y, mean, 0.5)
    np.testing.assert_allclose(values(idata, "log_likelihood", "y"), pointwise)
    log_p = pointwise.sum(1) + stats.norm.logpdf(w, 0, 10).sum(1)
    np.testing.assert_allclose(values(idata, "sample_stats", "log_p"), log_p)
    log_q = stats.multivariate_normal.logpdf(w, EXACT[0], np.linalg.inv(EXACT[1]))
    np.testing.assert_allclose(values(idata, "sample_stats", "log_q"), log_q, atol=1e-6)
    np.testing.assert_array_equal(idata["observed_data"]["y"], Y)
    residuals = values(idata, "posterior_predictive", "y") - mean
    np.testing.assert_allclose(residuals.std(0), 0.5, rtol=0.1)
    np.testing.assert_allclose(residuals.std(1).mean(), 0.5, rtol=0.02)


@pytest.mark.filterwarnings("ignore")
def test_arviz_takes_it(export, idata, tmp_path):
    summary = az.summary(idata, var_names=["w"])
    assert list(summary.index) == ["w[intercept]", "w[slope]"]
    assert summary["r_hat"].astype(float).isna().all()
    hat = np.einsum("ij,jk,ik->i", design(SHIFTED), np.linalg.inv(EXACT[1]), design(SHIFTED)) / 0.25
    left_out = stats.norm.logpdf(
        (Y - design(SHIFTED) @ EXACT[0]) / (1 - hat), 0, 0.5 / (1 - hat) ** 0.5
    )
    loo = az.loo(idata)
    assert (loo.elpd_loo if IS_OLD else loo.elpd) == pytest.approx(left_out.sum(), abs=0.3)
    assert len(az.compare({"a": idata, "b": export(jax.random.key(1))})) == 2
    (az.plot_posterior if IS_OLD else az.plot_dist)(idata, var_names=["w"])
    az.plot_ppc(idata, num_pp_samples=5) if IS_OLD else az.plot_ppc_dist(idata, num_samples=5)
    idata.to_netcdf(str(tmp_path / "fit.nc"))
    loaded = az.from_netcdf(str(tmp_path / "fit.nc"))
    for group, name in [("posterior", "w"), ("log_likelihood", "y"), ("observed_data", "y")]:
        assert loaded[group][name].equals(idata[group][name])


def test_a_second_call_compiles_nothing_and_extends_the_first(export, idata, caplog):
    with jax.log_compiles():
        longer = export(num_samples=1234, dims={"w": ["weight"]})
    assert "Compiling" not in caplog.text
    assert longer["posterior"]["w"].dims == ("chain", "draw", "weight")
    np.testing.assert_array_equal(
        values(longer, "posterior", "w")[:1000], idata["posterior"]["w"][0]
    )


def test_the_prior_and_predictions(export):
    found = export(prior=True, predictions={"x": pd.Series(NEW)}, coords={"rows": 5 + X})
    np.testing.assert_allclose(values(found, "prior", "w").std(0), 10, rtol=0.1)
    noise = values(found, "prior_predictive", "y") - values(found, "prior", "mean")
    assert noise.std() == pytest.approx(0.5, rel=0.02)
    mean = values(found, "posterior", "w") @ design(NEW).T
    np.testing.assert_allclose(values(found, "predictions", "mean"), mean)
    assert (values(found, "predictions", "y") - mean).std() == pytest.approx(0.5, rel=0.05)
    np.testing.assert_array_equal(found["predictions"]["rows"], range(7))
    np.testing.assert_array_equal(found["observed_data"]["rows"], 5 + X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"correction": "psis"}, "correction must be"),
        ({"num_samples": 0}, "num_samples"),
        ({"dims": {"v": ["a"]}}, r"match no site: \['v'\]"),
        ({"dims": {"w": ["a", "b"]}}, "has 1 axes"),
    ],
)
def test_bad_options(export, options, message):
    with pytest.raises(ValueError, match=message):
        export(**options)


def test_linear_response_on_a_subsampled_model_is_the_exact_covariance():
    svi = NatGradSVI(line, AutoNormal(line), noise=0.5, batch=20)
    result = svi.run(KEY, 5000, SHIFTED, y=Y, progress_bar=False)
    found = svi.to_arviz(KEY, result, SHIFTED, y=Y, correction="linear_response")
    assert found["log_likelihood"]["y"].shape == (1, 1000, 100)
    w, mean = values(found, "posterior", "w"), np.asarray(result.params["w_auto_loc"])
    np.testing.assert_allclose(np.cov(w.T), np.linalg.inv(EXACT[1]), rtol=0.15)
    log_q = stats.multivariate_normal.logpdf(w, mean, np.linalg.inv(EXACT[1]))
    np.testing.assert_allclose(values(found, "sample_stats", "log_q"), log_q, atol=1e-6)


def test_a_hand_written_guide_with_local_latents_and_a_fitted_parameter():
    def model(size, y=None):
        centre = numpyro.param("centre", 0.0)
        numpyro.factor("penalty", -(centre**2) / 100)
        with numpyro.plate("rows", size, subsample_size=5):
            z = numpyro.sample("z", dist.Normal(centre))
            observed = None if y is None else numpyro.subsample(y, event_dim=0)
            numpyro.sample("y", dist.Normal(z, 0.5), obs=observed)

    def guide(size, y=None):
        with numpyro.plate("rows", size, subsample_size=5):
            loc = numpyro.param("loc", jnp.zeros(size), event_dim=0)
            log_scale = numpyro.param("log_scale", jnp.zeros(size), event_dim=0)
            numpyro.sample("z", dist.Normal(loc, jnp.exp(log_scale)))

    y, svi = np.linspace(-3, 3, 20), NatGradSVI(model, guide)
    state = svi.init(KEY, 20, y, init_params={"centre": 30.0, "loc": y})
    found = svi.to_arviz(KEY, state, 20, y, predictions={"size": 20})
    assert (
        list(found["log_likelihood"].data_vars) == list(found["observed_data"].data_vars) == ["y"]
    )
    z = values(found, "posterior", "z")
    np.testing.assert_allclose(z.mean(0), y, atol=0.15)
    log_p = (stats.norm.logpdf(z, 30) + stats.norm.logpdf(y, z, 0.5)).sum(1) - 9
    np.testing.assert_allclose(values(found, "sample_stats", "log_p"), log_p)
    np.testing.assert_allclose(values(found, "predictions", "y").mean(0), 30, atol=0.15)


def test_masked_rows_are_left_out_of_the_log_likelihood():
    def model(y):
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("rows", len(y)), handlers.mask(mask=y == y):
            numpyro.sample("y", dist.Normal(mean), obs=y)

    y, svi = np.array([0.1, np.nan, 0.3]), NatGradSVI(model, AutoNormal(model))
    found = svi.to_arviz(KEY, svi.init(KEY, y), y)
    np.testing.assert_array_equal(found["log_likelihood"]["rows"], [0, 2])
    assert np.isfinite(az.loo(found).se) and found["posterior_predictive"].sizes["rows"] == 3


def test_axes_events_and_what_cannot_be_drawn():
    def model(groups, y):
        flat = numpyro.sample("flat", dist.ImproperUniform(dist.constraints.real, (), ()))
        with numpyro.plate("groups", groups, dim=-2):
            effect = numpyro.sample("effect", dist.Normal().expand([3]).to_event(1))
            with numpyro.plate("rows", 4):
                mean = numpyro.deterministic("mean", flat + effect + jnp.zeros((4, 1)))
                numpyro.sample("y", dist.Normal(mean).to_event(1), obs=y)
        numpyro.sample("unplated", dist.Normal(flat), obs=np.zeros(5))

    data, svi = (2, np.zeros((2, 4, 3))), NatGradSVI(model, AutoNormal(model))
    state = svi.init(KEY, *data)
    found = svi.to_arviz(KEY, state, *data, num_samples=3, dims={"y": ["groups", "rows", "xyz"]})
    assert found["posterior"]["effect"].dims[2:] == ("groups", "effect_dim_1", "effect_dim_2")
    assert found["posterior"]["mean"].dims[2:] == ("groups", "rows", "mean_dim_2")
    assert found["log_likelihood"]["y"].dims[2:] == ("groups", "rows")
    assert len(np.unique(found["posterior_predictive"]["unplated"])) == 15
    with pytest.raises(ValueError, match="'flat' has an improper prior"):
        svi.to_arviz(KEY, state, *data, prior=True)
    with pytest.raises(ValueError, match="'effect' was fitted with shape"):
        svi.to_arviz(KEY, state, *data, predictions={"groups": 5, "y": None})


def test_enumerated_sites_are_drawn_from_their_posterior_and_summed_out_of_log_p():
    def model(y):
        gap = numpyro.sample("gap", dist.Normal(10, 1))
        with numpyro.plate("rows", len(y)):
            side = numpyro.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(gap * side), obs=y)

    guide = AutoNormal(handlers.block(handlers.seed(model, 0), hide=["side"]))
    y, svi = np.array([0.0, 10.0, 9.0, 1.0]), NatGradSVI(model, guide, loss=TraceEnum_ELBO())
    state = svi.init(KEY, y, init_params={"gap_auto_loc": 10.0})
    found = svi.to_arviz(KEY, state, y, num_samples=20)
    assert (values(found, "posterior", "side") == [0, 1, 1, 0]).all()
    gap = values(found, "posterior", "gap")
    mixture = (stats.norm.pdf(y) + stats.norm.pdf(y, gap[:, None])) / 2
    log_p = stats.norm.logpdf(gap, 10) + np.log(mixture).sum(1)
    np.testing.assert_allclose(values(found, "sample_stats", "log_p"), log_p)


def test_a_scan_is_simulated_from_its_own_past_and_scoped_names_are_kept_apart():
    def walk(series):
        with handlers.scope(prefix="trend"), numpyro.plate("parts", 2):
            drift = numpyro.sample("drift", dist.Normal(0, 0.01)).sum()

        def step(previous, observed):
            return numpyro.sample("series", dist.Normal(previous + drift), obs=observed), None

        scan(step, 0.0, series)

    series = np.linspace(5.0, 100.0, 20)
    svi = NatGradSVI(walk, AutoMultivariateNormal(walk))
    coords = {"trend/parts": ["a", "b"]}
    idata = svi.to_arviz(KEY, svi.init(KEY, series), series, prior=True, coords=coords)
    assert list(idata["posterior"]["trend.drift"]["trend.parts"].values) == ["a", "b"]
    paths = idata["prior_predictive"]["series"].values[0]
    assert abs(paths[:, -1].mean()) < 0.6  # and not near the data's 100
    assert np.diff(paths).std() == pytest.approx(1, abs=0.03)
    np.testing.assert_array_equal(idata["observed_data"]["series"], series)
