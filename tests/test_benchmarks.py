"""The benchmarks' scores agree with closed forms."""

import math
import sys
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro import handlers
from numpyro.infer import SVI, Trace_ELBO

# The benchmarks are part of the checkout, not of the installed package.
sys.path.append(str(Path(__file__).parents[1]))

from benchmarks import large_models
from benchmarks.cases import SUITES, Case
from benchmarks.guides import GUIDES, Gaussian, read_gaussian
from benchmarks.lowest import polisher
from benchmarks.measure import Row
from benchmarks.optimum import best_losses
from benchmarks.peers import AdamTimes
from benchmarks.scoring import Scorer
from benchmarks.search import Search
from benchmarks.summary import summary
from benchmarks.to_pass import TimeToPass

# The posterior of `chain` over (a, z), which is normalised: a Gaussian's loss is its divergence.
EXACT = Gaussian(np.array([300.0, 100.0]), np.array([[6.0, 0.5], [2.0, 0.0]]))


def chain():
    z = numpyro.sample("z", dist.Normal(100.0, 2.0))
    numpyro.sample("a", dist.Normal(3.0 * z, 0.5))


@pytest.fixture(scope="module")
def scorer():
    return Scorer(chain, {})


def test_loss_is_the_closed_form_even_when_jax_is_in_float32(scorer):
    standard = Gaussian(np.zeros(2), np.ones(2))
    squares = (100.0**2 + 1) / 2.0**2 + (1 + 3.0**2) / 0.5**2
    with jax.enable_x64(False):
        assert scorer.loss(EXACT) == pytest.approx(0.0, abs=1e-9)
        assert scorer.loss(standard) == pytest.approx(squares / 2 - 1, rel=1e-12)
    assert large_models.divergence(standard, EXACT) == pytest.approx(squares / 2 - 1)


def test_a_broken_fit_has_infinite_loss(scorer):
    assert scorer.loss(Gaussian(np.full(2, np.nan), np.ones(2))) == math.inf
    assert scorer.loss(Gaussian(np.zeros(2), np.zeros(2))) == math.inf


def test_reference_optimiser_finds_both_optima(scorer):
    diagonal = math.log(1 + (3.0 * 2.0 / 0.5) ** 2) / 2
    assert best_losses(scorer) == pytest.approx({"dense": 0.0, "diagonal": diagonal}, abs=1e-4)


def test_moment_errors_are_in_mcmc_sds(scorer):
    errors = scorer.moment_errors(EXACT, {"z": {"mean": [101.0], "sd": [4.0]}})
    assert errors["mean_in_sds"] == pytest.approx(0.25)
    assert errors["sd_ratio"] == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("family", GUIDES)
def test_guides_are_read_in_order_of_site_name(family):
    guide = GUIDES[family](chain)
    svi = SVI(chain, guide, optax.identity(), Trace_ELBO())
    params = svi.get_params(svi.init(jax.random.key(0)))
    gaussian, medians = read_gaussian(guide, params), guide.median(params)
    np.testing.assert_allclose(gaussian.mean, [medians["a"], medians["z"]])
    np.testing.assert_allclose(gaussian.cholesky(), 0.1 * np.eye(2), atol=1e-6)


def test_logistic_quadrature_is_the_divergence_where_the_posterior_is_gaussian():
    scorer = large_models.LogisticScorer(*large_models.logistic_data(rows=50_000, columns=4))
    mean, root = scorer.optimum
    nearby = Gaussian(mean + root @ np.full(4, 0.5), 1.2 * root)
    expected = large_models.divergence(nearby, scorer.optimum)
    assert scorer.loss(nearby) == pytest.approx(expected, abs=0.02)


def test_polishing_reaches_the_optimum_from_a_rough_fit(scorer):
    rough = Gaussian(EXACT.mean + EXACT.root @ [1.0, -1.0], 0.7 * EXACT.cholesky())
    assert scorer.loss(rough) > 1
    assert scorer.loss(polisher(scorer, None)(rough)) == pytest.approx(0.0, abs=1e-3)


@pytest.mark.parametrize("name", SUITES["everyday"])
def test_everyday_models_take_their_data(name):
    model, data = Case(name).load()
    jax.eval_shape(lambda key: handlers.seed(model, key)(**data), jax.random.key(0))


def test_the_summary_counts_a_failure_as_slower_than_adam():
    def row(name, ours, adam, we_pass=True, adam_passes=True):
        search = Search(adam_passes, 100, False, "0.1", 0.0, 0.0, 1.0)
        to_pass = {None: TimeToPass(we_pass, 10, ours)}
        times = AdamTimes(adam, None, False)
        return Row(name, 3, 0.1, to_pass=to_pass, search=search, adam_gap=0.0, adam=times)

    rows = [
        row("quick", 1.0, 8.0),
        row("slow", 2.0, 1.0),
        row("failed", 1.0, 5.0, we_pass=False),
        row("alone", 4.0, 1.0, adam_passes=False),
        row("hard", 1.0, 1.0, we_pass=False, adam_passes=False),
    ]
    line = list(summary(rows, [None]))[-1]
    assert "median 0.25×" in line
    assert "slower than Adam: failed 0.00×, slow 0.50×; neither passes: hard" in line
