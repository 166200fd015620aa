"""`NatGradSVI` as a drop-in for `SVI`: its interface, its state and its errors."""

import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from models import KEY, X, Y, dense_kl, design, fit, linear_posterior, regression
from numpyro.infer import SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoMultivariateNormal

from numpyro_natgrad import ConvergenceWarning, NatGradSVI

EXACT = linear_posterior(design(X), Y)


def logistic(x, y):
    w = numpyro.sample("w", dist.Normal(0, 3).expand([2]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=w[0] + w[1] * x), obs=y)


LABELS = (Y > 1).astype(int)


@pytest.fixture(scope="module")
def svi():
    return NatGradSVI(regression, AutoMultivariateNormal(regression))


@pytest.fixture(scope="module")
def result(svi):
    return svi.run(KEY, 10_000, X, y=Y, progress_bar=False)


@pytest.fixture(scope="module")
def unit_step():
    return NatGradSVI(regression, AutoMultivariateNormal(regression), natgrad_lr=1.0)


def test_run_stops_at_the_posterior_and_pads_the_losses(svi, result):
    report = svi.report(result)
    assert report.converged and report.steps < 20
    assert set(report.natural) == {"auto_loc", "auto_scale_tril"} and not report.optax
    assert "Converged" in str(report)
    assert dense_kl(result.params, EXACT) < 1e-9
    covariance = 100 * design(X) @ design(X).T + 0.25 * np.eye(len(X))
    evidence = dist.MultivariateNormal(0, covariance).log_prob(Y)
    assert result.losses.shape == (10_000,) and result.losses[0] > 1 - evidence
    np.testing.assert_allclose(result.losses[report.steps :], -evidence, rtol=1e-9)


def test_params_serve_numpyro_unchanged(svi, result):
    np.testing.assert_allclose(svi.guide.median(result.params)["w"], EXACT[0])
    draws = Predictive(svi.guide, params=result.params, num_samples=4000)(KEY, X, Y)["w"]
    np.testing.assert_allclose(draws.std(0), np.diag(np.linalg.inv(EXACT[1])) ** 0.5, rtol=0.05)


def test_progress_bar_changes_nothing_and_shows_the_fit(svi, result, capsys):
    shown = svi.run(KEY, 10_000, X, y=Y)
    np.testing.assert_array_equal(shown.losses, result.losses)
    text = capsys.readouterr().err
    assert all(word in text for word in ("loss", "step size", "gap"))


def test_update_returns_the_loss_before_the_step(svi, result):
    state = svi.init(KEY, X, y=Y)
    for step in range(4):
        before = svi.evaluate(state, X, y=Y)
        state, loss = svi.update(state, X, y=Y)
        np.testing.assert_allclose([before, result.losses[step]], loss, rtol=1e-9)


def test_update_works_under_jit_scan_and_vmap():
    svi = NatGradSVI(regression, AutoMultivariateNormal(regression))

    def fitted(key, y):
        state = svi.init(key, X, y)
        return svi.get_params(jax.lax.scan(lambda s, _: svi.update(s, X, y), state, length=8)[0])

    params = jax.jit(jax.vmap(fitted))(jax.random.split(KEY), jnp.stack([Y, -3 * Y]))
    np.testing.assert_allclose(params["auto_loc"], np.outer([1, -3], EXACT[0]), rtol=1e-6)


def test_a_thousand_data_sets_fit_under_vmap(svi, result):
    scales = np.linspace(1, 3, 1000)
    batch = jax.vmap(lambda y: svi.run(KEY, 50, X, y=y, progress_bar=False))(np.outer(scales, Y))
    np.testing.assert_allclose(batch.params["auto_loc"], np.outer(scales, EXACT[0]), rtol=1e-6)
    assert batch.state.fit.progress.is_converged.all()
    assert svi.report(jax.tree.map(lambda x: x[1], batch)).converged


@pytest.mark.parametrize(("shift", "scale"), [(0, 0.1), (1e6 * 0.05, 0.1), (0, 1e-6)])
def test_one_unit_step_is_exact_and_a_second_changes_nothing(unit_step, shift, scale):
    start = {"auto_loc": np.full(2, float(shift)), "auto_scale_tril": scale * np.eye(2)}
    first = unit_step.run(KEY, 1, X, Y, init_params=start, progress_bar=False)
    assert dense_kl(first.params, EXACT) < 1e-6
    assert unit_step.report(first).converged and unit_step.report(first).steps == 1
    second = unit_step.run(KEY, 1, X, Y, init_state=first.state, progress_bar=False)
    assert dense_kl(second.params, EXACT) < 1e-12


def test_a_schedule_gives_the_textbook_iterates():
    sizes = np.array([0.0, 0.1, 0.5, 0.3])
    guide = AutoMultivariateNormal(regression)
    svi = NatGradSVI(regression, guide, natgrad_lr=lambda step: jnp.asarray(sizes)[step])
    state = svi.init(KEY, X, Y)
    precision = 100 * np.eye(2)
    information = precision @ svi.get_params(state)["auto_loc"]
    for size in sizes:
        state, _ = svi.update(state, X, Y)
        precision = (1 - size) * precision + size * EXACT[1]
        information = (1 - size) * information + size * EXACT[1] @ EXACT[0]
        expected = np.linalg.solve(precision, information), precision
        assert dense_kl(svi.get_params(state), expected) < 1e-12


@pytest.mark.parametrize("size", [0, -0.1, 1.5, np.nan])
def test_a_bad_step_size_is_refused(size):
    with pytest.raises(ValueError, match="natgrad_lr"):
        NatGradSVI(regression, AutoMultivariateNormal(regression), natgrad_lr=size)


def test_a_schedule_that_goes_bad_is_refused():
    schedule = optax.linear_schedule(0.5, 2.0, 30)
    with pytest.raises(ValueError, match="at step 11"):
        fit(regression, AutoMultivariateNormal(regression), X, Y, options={"natgrad_lr": schedule})


def test_a_run_that_ends_short_warns(svi):
    with pytest.warns(ConvergenceWarning, match="Not converged after 2 steps"):
        short = svi.run(KEY, 2, X, y=Y, progress_bar=False)
    assert not svi.report(short).converged


def test_convergence_is_not_inherited(svi, result):
    other = linear_posterior(design(X), 50 - Y)
    again = svi.run(KEY, 100, X, y=50 - Y, init_state=result.state, progress_bar=False)
    assert dense_kl(again.params, other) < 1e-6
    state = result.state
    for _ in range(6):
        state, _ = svi.update(state, X, y=50 - Y)
    assert dense_kl(svi.get_params(state), other) < 1e-6


@pytest.fixture
def optimising():
    """JAX's default, which the other tests turn off for speed."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


def test_a_first_run_compiles_three_programs_and_later_ones_none(optimising, caplog):
    def model(x, y):
        w = numpyro.sample("w", dist.Normal().expand([7]).to_event(1))
        numpyro.sample("y", dist.Normal(jnp.polyval(w, x)), obs=y)

    def compiled(*args):
        caplog.clear()
        with jax.log_compiles():
            svi.run(*args, progress_bar=False)
        return sum(record.getMessage().startswith("Compiling") for record in caplog.records)

    svi, other_key = NatGradSVI(model, AutoMultivariateNormal(model)), jax.random.key(1)
    assert compiled(KEY, 100, X, Y) == 3
    assert compiled(other_key, 100, X + 1, Y + 1) == 0
    assert compiled(KEY, 5000, X, Y) == 0
    # JAX refuses compiler options on a nested `jit`, even where no argument is traced.
    assert jax.eval_shape(lambda: svi.run(KEY, 9, X, Y, progress_bar=False)).losses.shape == (9,)


RESUME = """
import pickle, sys, jax
jax.config.update("jax_enable_x64", True)
from test_svi import *
svi = NatGradSVI(logistic, AutoMultivariateNormal(logistic))
state = pickle.loads(Path(sys.argv[1]).read_bytes())
before = svi.get_params(state)
for _ in range(5):
    state, _ = jax.jit(svi.update)(state, X, LABELS)
Path(sys.argv[1]).write_bytes(pickle.dumps((before, svi.get_params(state))))
"""


def test_a_state_resumes_in_a_new_process(tmp_path):
    svi = NatGradSVI(logistic, AutoMultivariateNormal(logistic))
    states = [svi.init(KEY, X, LABELS)]
    for _ in range(12):
        states.append(svi.update(states[-1], X, LABELS)[0])
    file = tmp_path / "state.pickle"
    file.write_bytes(pickle.dumps(states[7]))
    subprocess.run([sys.executable, "-c", RESUME, file], check=True, cwd=Path(__file__).parent)
    for found, state in zip(pickle.loads(file.read_bytes()), (states[7], states[12]), strict=True):
        for name, value in svi.get_params(state).items():
            np.testing.assert_allclose(found[name], value, rtol=1e-12)


def coin(flips):
    bias = numpyro.sample("bias", dist.Beta(numpyro.param("prior", 2.0), 2.0))
    with numpyro.plate("flips", len(flips), subsample_size=20):
        numpyro.sample("y", dist.Bernoulli(bias), obs=numpyro.subsample(flips, event_dim=0))


def coin_guide(flips):
    counts = numpyro.param("counts", jnp.ones(2), constraint=dist.constraints.positive)
    numpyro.sample("bias", dist.Beta(counts[0], counts[1]))


@pytest.mark.filterwarnings("ignore::numpyro_natgrad.ConvergenceWarning")
def test_with_no_gaussian_site_it_is_svi():
    ours, theirs = (
        kind(coin, coin_guide, numpyro.optim.Adam(0.01), Trace_ELBO()).run(
            KEY, 200, jnp.asarray(LABELS), progress_bar=False
        )
        for kind in (NatGradSVI, SVI)
    )
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-9)
    for name, value in theirs.params.items():
        np.testing.assert_allclose(ours.params[name], value, rtol=1e-9)


@pytest.mark.parametrize(
    "convert", [pd.Series, lambda x: x.astype(np.float32)], ids=["pandas", "float32"]
)
def test_data_as_people_pass_it(svi, result, convert):
    found = svi.run(KEY, 100, convert(X), y=convert(Y), progress_bar=False)
    assert dense_kl(found.params, EXACT) < 1e-9


def test_a_model_that_needs_concrete_data_never_gets_a_stale_fit():
    def groups(group, y):
        means = numpyro.sample("means", dist.Normal(0, 10).expand([len(np.unique(group))]))
        numpyro.sample("y", dist.Normal(means[group], 0.5), obs=y)

    svi = NatGradSVI(groups, AutoMultivariateNormal(groups))
    for group in (LABELS, 1 - LABELS):
        found = svi.run(KEY, 100, group, Y, progress_bar=False)
        assert dense_kl(found.params, linear_posterior(np.eye(2)[group], Y)) < 1e-9


def test_bad_data_are_named_and_leave_the_state_usable(svi, result):
    bad = np.where(np.arange(100) == 17, np.nan, Y)
    for call in (svi.init, lambda key, *args, **kwargs: svi.run(key, 100, *args, **kwargs)):
        with pytest.raises(ValueError, match=r"site 'y'.*row 17"):
            call(KEY, X, y=bad)
    state, loss = svi.update(result.state, X, y=bad)
    assert np.isnan(loss) and svi.report(state).skipped == 1
    assert dense_kl(svi.get_params(state), EXACT) < 1e-9


def test_forward_mode_fits_a_model_with_a_while_loop():
    def model(y):
        z = numpyro.sample("z", dist.Normal(0, 1))
        doubled = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, 2 * c[1]), (0, z))[1]
        numpyro.sample("y", dist.Normal(doubled, 1), obs=y)

    def guide(y):
        scale = numpyro.param("scale", 1.0, constraint=dist.constraints.positive)
        numpyro.sample("z", dist.Normal(numpyro.param("loc", 0.0), scale))

    params, _ = fit(model, guide, 17.0, forward_mode_differentiation=True)
    np.testing.assert_allclose([params["loc"], params["scale"]], [4, 17**-0.5])


def test_importing_is_light_and_changes_no_setting():
    check = (
        "import sys, jax, numpyro_natgrad;"
        "assert not {'gpjax', 'arviz'} & set(sys.modules) and not jax.config.jax_enable_x64"
    )
    subprocess.run([sys.executable, "-c", check], check=True)


def test_init_params_may_be_lists_and_must_be_valid(svi):
    state = svi.init(KEY, X, y=Y, init_params={"auto_loc": [1, 2]})
    np.testing.assert_array_equal(svi.get_params(state)["auto_loc"], [1, 2])
    with pytest.raises(ValueError, match="auto_scale_tril"):
        svi.run(KEY, 100, X, y=Y, init_params={"auto_scale_tril": -np.eye(2)})


def test_a_setting_that_the_model_closes_over_may_change():
    settings = {"noise": 0.5}

    def model():
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("z", dist.Normal()), settings["noise"]), obs=5
        )

    svi = NatGradSVI(model, AutoMultivariateNormal(model))
    for settings["noise"] in (0.5, 2.0):
        params = svi.run(KEY, 100, progress_bar=False).params
        np.testing.assert_allclose(params["auto_loc"], 5 / (1 + settings["noise"] ** 2))
