"""`diagnose`, importance resampling and the progress plot, on posteriors that are known."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from models import KEY, X, Y, design, linear_posterior, regression
from numpyro import handlers
from numpyro.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal

from numpyro_natgrad import NatGradSVI
from numpyro_natgrad.core.iteration import Progress
from numpyro_natgrad.core.loop import HISTORY_SHAPE, recorded

matplotlib.use("Agg")


@pytest.fixture(scope="module")
def svi():
    return NatGradSVI(regression, AutoMultivariateNormal(regression))


@pytest.fixture(scope="module")
def result(svi):
    return svi.run(KEY, 1000, X, Y, progress_bar=False)


def altered(result, shift=0.0, factor=1.0):
    """The exact fit, moved by `shift` sds and widened by `factor`."""
    loc, root = result.params["auto_loc"], result.params["auto_scale_tril"]
    params = {"auto_loc": loc + shift * root[:, 0], "auto_scale_tril": factor * root}
    return result._replace(params=params)


def test_an_exact_fit_is_good_and_a_second_call_compiles_nothing(svi, result, caplog):
    found = svi.diagnose(KEY, result, X, Y)
    assert found.good and found.pareto_k == 0 and not found.advice
    assert "Good" in str(found) and "Converged" in str(found)
    with jax.log_compiles():
        assert not svi.diagnose(jax.random.key(1), result, X, Y + 1).close
    assert "Compiling" not in caplog.text


def test_an_exact_fit_is_good_in_float32(result):
    # Copies, since JAX remembers the precision in which it first met an array.
    x, y = X.astype(np.float32), Y.astype(np.float32)
    with jax.enable_x64(False):
        svi = NatGradSVI(regression, AutoMultivariateNormal(regression))
        params = jax.tree.map(lambda x: np.asarray(x, np.float32), result.params)
        found = svi.diagnose(KEY, svi.init(KEY, x, y, init_params=params), x, y)
    assert found.close and found.pareto_k == 0
    assert not found.converged and not found.good


def test_errors_that_pareto_k_lets_pass_are_measured(svi, result):
    shifted = svi.diagnose(KEY, altered(result, shift=0.5), X, Y)
    assert shifted.pareto_k < 0.7 and shifted.converged and not shifted.close
    assert shifted.mean_error["w"] == pytest.approx(0.5, abs=0.07)
    assert "w: mean off" in str(shifted) and "importance" in shifted.advice
    wide = svi.diagnose(KEY, altered(result, factor=1.5), X, Y)
    assert wide.sd_ratio["w"] == pytest.approx(1 / 1.5, rel=0.05) and "too large" in str(wide)
    assert not svi.diagnose(KEY, altered(result, factor=1 / 1.5), X, Y).close


@pytest.mark.parametrize(("tail", "is_close"), [(1e-6, True), (1.0, False)])
def test_a_heavy_tail_of_weights_counts_only_if_it_has_some_size(tail, is_close):
    def model():
        z = numpyro.sample("z", dist.Normal())
        numpyro.factor("tail", jnp.log1p(tail * z**8))

    svi = NatGradSVI(model, lambda: numpyro.sample("z", dist.Normal(numpyro.param("loc", 0.0))))
    found = svi.diagnose(KEY, svi.init(KEY))
    assert found.pareto_k > 0.7 and found.close == found.can_resample == is_close


def test_resampling_repairs_a_guide_where_k_allows(svi, result):
    def resampled(**change):
        return svi.to_arviz(KEY, altered(result, **change), X, Y, correction="importance")

    mean, precision = linear_posterior(design(X), Y)
    draws = resampled(shift=0.7, factor=1.3)["posterior"]["w"].to_numpy()[0]
    scores = (draws - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose([scores.mean(0), scores.std(0)], [[0, 0], [1, 1]], atol=0.1)
    with pytest.raises(ValueError, match="Pareto k"):
        resampled(shift=8.0)


def test_a_diagonal_guide_is_told_which_sds_are_too_small():
    def model(x, y):
        regression(x, y)
        numpyro.sample("apart", dist.LogNormal())

    svi = NatGradSVI(model, AutoNormal(model))
    found = svi.diagnose(KEY, svi.run(KEY, 1000, X + 5, Y, progress_bar=False), X + 5, Y)
    precision = linear_posterior(design(X + 5), Y)[1]
    factor = (np.linalg.inv(precision) * precision)[0, 0] ** 0.5
    assert found.converged and not found.close
    assert found.linear_response == pytest.approx({"w": factor, "apart": 1}, rel=0.05)
    assert "w: sd up to 8." in str(found) and "apart" not in str(found)
    assert "linear_response" in found.advice


def test_linear_response_lets_the_scales_respond():
    # For log σ, the curvature of the mean alone is 2N. Each weight's scale takes 2 from that.
    rng = np.random.default_rng(0)
    columns, y = np.linalg.qr(rng.standard_normal((40, 20)))[0], rng.standard_normal(40)

    def model():
        w = numpyro.sample("w", dist.Normal(0, 100).expand([20]))
        log_noise = numpyro.sample("log_noise", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(columns @ w, jnp.exp(log_noise)), obs=y)

    svi = NatGradSVI(model, AutoNormal(model))
    found = svi.diagnose(KEY, svi.run(KEY, 5000, progress_bar=False))
    assert found.linear_response["log_noise"] == pytest.approx(2**0.5, rel=0.1)


def test_a_point_estimate_is_not_mistaken_for_an_exact_fit():
    svi = NatGradSVI(regression, AutoDelta(regression))
    state = svi.init(KEY, X, Y)
    found = svi.diagnose(KEY, state, X, Y)
    assert not found.close and "point estimate of w" in str(found)
    with pytest.warns(UserWarning, match="point estimate"):
        svi.to_arviz(KEY, state, X, Y)


def test_a_scale_on_both_model_and_guide_hides_nothing():
    def model():
        numpyro.sample("z", dist.Normal())

    def guide():
        numpyro.sample("z", dist.Normal(numpyro.param("loc", 0.6)))

    svi = NatGradSVI(handlers.scale(model, 1e-4), handlers.scale(guide, 1e-4))
    found = svi.diagnose(KEY, svi.init(KEY))
    assert found.mean_error["z"] == pytest.approx(0.6, abs=0.07)


def test_the_plot_shows_each_step(svi, result):
    report = svi.report(result)
    loss, size, gap = (axis.lines[0] for axis in svi.plot_progress(result).axes)
    np.testing.assert_array_equal(loss.get_xdata(), 1 + np.arange(report.steps))
    losses = np.asarray(result.losses[: report.steps])
    np.testing.assert_allclose(loss.get_ydata(), losses - losses.min())
    assert 0 < min(size.get_ydata()) <= 1 and gap.get_ydata()[-1] == report.gap
    start = svi.init(KEY, X, Y)
    assert jax.tree.structure(start) == jax.tree.structure(result.state)
    with pytest.raises(ValueError, match="no history"):
        svi.plot_progress(start)


def test_a_long_history_is_thinned_in_order_and_keeps_its_end():
    def add(history, step):
        return recorded(history, Progress.start()._replace(steps=step), 0.0), None

    history = jax.lax.scan(add, np.zeros(HISTORY_SHAPE), np.append(np.arange(1, 5001), 10**8))[0]
    steps = np.trim_zeros(np.asarray(history[:-1, 0]))
    assert (np.diff(steps) > 0).all() and steps[-1] == 5000 and history[-1, 0] == 10**8


def test_importing_needs_no_plotting_library():
    check = "import sys, numpyro_natgrad; assert not {'matplotlib', 'xarray'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_linear_response_is_not_advised_where_it_overshoots():
    def ridge():
        a = numpyro.sample("a", dist.Normal(0, 100))
        b = numpyro.sample("b", dist.Normal(a, 1))
        # Walls that the guide's own draws never reach, and so linear response cannot see.
        numpyro.factor("walls", -((b / 20) ** 8))

    svi = NatGradSVI(ridge, AutoNormal(ridge))
    params = {f"{site}_auto_{k}": v for site in "ab" for k, v in (("loc", 0.0), ("scale", 1.0))}
    found = svi.diagnose(KEY, svi.run(KEY, 1000, progress_bar=False, init_params=params))
    assert found.linear_response["a"] > 50 and not found.can_respond
    assert "overshoots" in str(found) and "linear_response" not in found.advice
