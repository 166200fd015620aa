"""Inputs on which other tools fail, through the public interface. Other files hold the rest."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from models import KEY, X, Y, dense_kl, design, fit, linear_posterior, regression
from numpyro import handlers
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from numpyro_natgrad import ConvergenceWarning, NatGradSVI

EXACT = linear_posterior(design(X), Y)
ROW_17 = np.arange(100) == 17


def run(svi, steps, *args, **kwargs):
    return svi.run(KEY, steps, *args, progress_bar=False, **kwargs)


def test_an_observation_far_from_the_prior():
    def model(y, sd):
        numpyro.sample("y", dist.Normal(numpyro.sample("z", dist.Normal()), sd), obs=y)

    svi = NatGradSVI(model, AutoNormal(model))
    for y, noise, mean, sd in [(10.0, 0.5, 8, 0.2**0.5), (100.0, 1e-5, 99.99999999, 1e-5)]:
        params = run(svi, 1000, y, noise).params
        assert params["z_auto_loc"] == pytest.approx(mean, abs=1e-4 * sd)
        assert params["z_auto_scale"] == pytest.approx(sd, rel=1e-4)


@pytest.mark.parametrize("copies", [1, 100])
def test_one_step_size_serves_any_number_of_rows_and_leaves_no_bias(copies):
    x, y, options = np.tile(X, copies), np.tile(Y, copies), {"natgrad_lr": np.float32(0.1)}
    guide, steps = AutoMultivariateNormal(regression), 300 if copies > 1 else 5000
    params, _ = fit(regression, guide, x, y, steps=steps, options=options)
    assert dense_kl(params, linear_posterior(design(x), y)) < 1e-9


def test_a_schedule_may_start_from_zero_but_not_turn_nan():
    guide = AutoMultivariateNormal(regression)
    warm_up = {"natgrad_lr": optax.linear_schedule(0.0, 1.0, 5)}
    assert dense_kl(fit(regression, guide, X, Y, steps=20, options=warm_up)[0], EXACT) < 1e-9
    with pytest.raises(ValueError, match="at step 6"):
        fit(regression, guide, X, Y, options={"natgrad_lr": lambda i: (5.0 - i) ** 0.5 / 5})


def test_a_masked_nan_gives_the_fit_without_its_row():
    def model(x, y):
        w = numpyro.sample("w", dist.Normal(0, 10).expand([2]).to_event(1))
        with handlers.mask(mask=y == y):
            numpyro.sample("y", dist.Normal(w[0] + w[1] * x, 0.5), obs=y)

    params, _ = fit(model, AutoMultivariateNormal(model), X, np.where(ROW_17, np.nan, Y))
    assert dense_kl(params, linear_posterior(design(X[~ROW_17]), Y[~ROW_17])) < 1e-9


def test_a_data_frame_a_list_integers_and_a_python_size():
    def model(table, counts, y, size):
        w = numpyro.sample("w", dist.Normal(0, 10).expand([2]).to_event(1))
        with numpyro.plate("rows", size):
            mean = w[0] * counts + w[1] * table["x"].to_numpy()
            numpyro.sample("y", dist.Normal(mean, 0.5), obs=np.array(y))

    data = pd.DataFrame({"x": X, "label": "a"}), np.ones(100, int), Y.tolist(), 100
    assert dense_kl(fit(model, AutoMultivariateNormal(model), *data)[0], EXACT) < 1e-9


def glm(x, y, likelihood):
    w = numpyro.sample("w", dist.Normal())
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", likelihood(w * x), obs=y)


def poisson(mean):
    return dist.Poisson(1 + mean**2)


@pytest.mark.parametrize(
    ("x", "y", "likelihood", "message"),
    [
        (X, Y[:, None], dist.Normal, r"'y'.*\(100, 1\).*\(100,\)"),
        (np.where(ROW_17, np.nan, X), Y, dist.Normal, "'y'.*row 17"),
        (X, np.where(ROW_17, -1, 2), poisson, "'y'.*row 17: -1"),
        (X, np.where(ROW_17, 1.5, 2), poisson, "'y'.*row 17: 1.5"),
        (X, np.sign(X), dist.BernoulliLogits, "'y'.*row 0"),
        (X, None, dist.BernoulliLogits, "'y' is a discrete latent"),
        (X[:0], Y[:0], dist.Normal, "no rows"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_run_names_the_cause(x, y, likelihood, message):
    with pytest.raises(ValueError, match=message):
        fit(glm, AutoNormal(glm), x, y, likelihood)


def test_a_guide_that_does_not_match_its_model_or_its_start():
    with pytest.raises(ValueError, match="'w' is missing from the guide"):
        fit(regression, lambda x, y: None, X, Y)
    other = NatGradSVI(regression, AutoNormal(regression)).init(KEY, X, Y)
    svi = NatGradSVI(regression, AutoMultivariateNormal(regression))
    for call in (
        lambda: run(svi, 10, X, Y, init_params=other.params),
        lambda: run(svi, 10, X, Y, init_state=other),
        lambda: svi.to_arviz(KEY, other, X, Y),
        lambda: svi.diagnose(KEY, other, X, Y),
    ):
        with pytest.raises(ValueError, match="'w_auto_loc', 'w_auto_scale'"):
            call()


def flat(name, shape=()):
    return numpyro.sample(name, dist.ImproperUniform(dist.constraints.real, (), shape))


def separable():
    numpyro.sample("y", dist.Bernoulli(logits=flat("w") * X), obs=X > 0)
    numpyro.sample("other", dist.Normal(flat("level"), 0.5), obs=Y)


def duplicated():
    numpyro.sample("y", dist.Normal(flat("level") + flat("w", (2,)).sum() * X, 0.5), obs=Y)


@pytest.mark.parametrize(
    ("model", "family"), [(separable, AutoMultivariateNormal), (duplicated, AutoNormal)]
)
def test_the_warning_names_the_site_that_runs_away(model, family):
    with pytest.warns(ConvergenceWarning, match="improper.*constrain 'w' the least"):
        assert not fit(model, family(model), steps=3000)[1].converged
