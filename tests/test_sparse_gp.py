"""`SparseGP` against GPJax and closed forms."""

import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import paramax
import pytest
from gp_problems import DUAL, INDUCING, NOISE, WHITENED, X, dataset, negative_elbo
from numpyro.infer import Predictive
from scipy.optimize import minimize

from numpyro_natgrad import NatGradSVI
from numpyro_natgrad.gp import SparseGP, autoguide, chunks, observe, projection

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_natgrad.ConvergenceWarning")

KEY = jax.random.key(0)
Y = (np.sin(2 * X) + 0.1 * NOISE)[:, 0]
COUNTS = np.round(3 * np.exp(np.sin(2 * X[:, 0])))


def rbf():
    return gpx.gps.Prior(kernel=gpx.kernels.RBF(), mean_function=gpx.mean_functions.Zero())


def fixed(name="f", inducing=INDUCING, **settings):
    return SparseGP(name, paramax.non_trainable(rbf()), inducing, **settings)


def model_of(gp, likelihood=lambda f: dist.Normal(f, 0.1), batch=None):
    def model(x, y=None):
        f, x, y = gp.sample(), jnp.asarray(x), None if y is None else jnp.asarray(y)
        with numpyro.plate("rows", len(x), subsample_size=batch) as i:
            observe("y", likelihood, f(x[i]), obs=None if y is None else y[i])

    return model


def run(svi, steps, y=Y, **settings):
    return svi.run(KEY, steps, jnp.asarray(X), jnp.asarray(y), progress_bar=False, **settings)


def design(z=INDUCING):
    """The rows' loadings on v, and their residual variances."""
    root = np.linalg.cholesky(np.exp(-((z[:, None] - z) ** 2) / 2) + 1e-6 * np.eye(len(z)))
    loadings = np.linalg.solve(root, np.exp(-((z[:, None] - X.T) ** 2) / 2)).T
    return loadings, 1 + 1e-6 - (loadings**2).sum(1)


def posterior(columns, y=Y):
    """The mean and precision of standard normal weights, with noise of sd 0.1."""
    precision = np.eye(columns.shape[1]) + 100 * columns.T @ columns
    return np.linalg.solve(precision, 100 * columns.T @ y), precision


@pytest.mark.parametrize(("method", "family"), [("salimbeni", WHITENED), ("dual", DUAL)])
def test_the_history_is_that_of_gpjax(method, family, monkeypatch):
    if method == "dual":  # as with many rows and inducing points
        monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 10 * 70)
        monkeypatch.setattr(projection, "MAX_SOLVED", 2)
    z = INDUCING[::2, None]
    gp = SparseGP("f", rbf(), z, learn_inducing=True)
    model = model_of(gp, lambda f: dist.Poisson(jnp.exp(f)))
    svi = NatGradSVI(model, gp.guide, optax.adam(0.01), natgrad_lr=0.1, method=method)
    result = run(svi, 20, COUNTS)
    theirs, history = gpx.fit_natgrads(
        model=family(rbf() * gpx.likelihoods.Poisson(), jnp.asarray(z)),
        objective=negative_elbo,
        train_data=dataset(COUNTS[:, None]),
        optim=optax.adam(0.01),
        natgrad_lr=0.1,
        num_iters=20,
        verbose=False,
    )
    np.testing.assert_allclose(result.losses, history, rtol=1e-8)
    lengthscale = paramax.unwrap(theirs.model.prior.kernel.lengthscale)
    np.testing.assert_allclose(result.params["f.kernel.lengthscale"], lengthscale, rtol=1e-8)


def test_one_step_is_exact_and_draws_and_predictions_agree(monkeypatch):
    gp = fixed(inducing=INDUCING[::4])
    svi = NatGradSVI(model_of(gp), gp.guide, natgrad_lr=1.0)
    result = run(svi, 1)
    loadings, residual = design(INDUCING[::4])
    mean, precision = posterior(loadings)
    variance = residual + (loadings @ np.linalg.inv(precision) * loadings).sum(1)
    monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 5 * 70)
    np.testing.assert_allclose(gp.predict(result.params, X), (loadings @ mean, variance), atol=1e-9)

    draws = Predictive(svi.model, guide=gp.guide, params=result.params, num_samples=4000)(KEY, X)
    np.testing.assert_allclose(draws["f_at_y"].var(0), variance, rtol=0.12)
    np.testing.assert_allclose(draws["y"].var(0), variance + 0.01, rtol=0.12)

    data = svi.to_arviz(KEY, result, jnp.asarray(X), jnp.asarray(Y), num_samples=20, prior=True)
    expected = dist.Normal(data.posterior["f_at_y"].values, 0.1).log_prob(Y)
    np.testing.assert_allclose(data.log_likelihood["y"].values, expected, rtol=1e-9)


def test_the_defaults_reach_the_collapsed_bound():
    gp = SparseGP("f", rbf(), INDUCING)
    svi = NatGradSVI(model_of(gp), gp.guide)
    result = run(svi, 500)
    assert svi.report(result).converged

    @jax.jit
    def collapsed(logs):
        lengthscale, variance = jnp.exp(logs)
        gram, cross = (
            variance * jnp.exp(-(((INDUCING[:, None] - x) / lengthscale) ** 2) / 2)
            for x in (INDUCING, X.T)
        )
        nystrom = cross.T @ jnp.linalg.solve(gram + 1e-6 * jnp.eye(20), cross)
        evidence = dist.MultivariateNormal(0.0, nystrom + 0.01 * jnp.eye(200)).log_prob(Y)
        return (variance + 1e-6 - jnp.diag(nystrom)).sum() / 0.02 - evidence

    best = minimize(collapsed, np.zeros(2), method="Nelder-Mead").fun
    assert result.losses[-1] == pytest.approx(best, abs=0.01)


def test_a_diagonal_q_has_the_exact_means():
    gp = fixed(diagonal=True)
    svi = NatGradSVI(model_of(gp), gp.guide)
    result = run(svi, 200)
    mean, precision = posterior(design()[0])
    assert svi.report(result).converged
    np.testing.assert_allclose(result.params["f.whitened_loc"], mean, atol=1e-3)
    np.testing.assert_allclose(result.params["f.whitened_scale"], np.diag(precision) ** -0.5, 1e-3)


def test_two_gps_and_a_coefficient_have_the_exact_means():
    first, second = fixed(inducing=INDUCING[::2]), fixed("g", INDUCING[::5], diagonal=True)

    def model(x, y):
        f, g, level = first.sample(), second.sample(), numpyro.sample("level", dist.Normal())
        observe("y", lambda f, g: dist.Normal(level + f + x[:, 0] * g, 0.1), f(x), g(x), obs=y)

    guide = autoguide(model, first, second)
    svi = NatGradSVI(model, guide)
    result = run(svi, 200)
    columns = np.c_[np.ones(len(X)), design(INDUCING[::2])[0], X * design(INDUCING[::5])[0]]
    assert svi.report(result).converged
    found = np.hstack(list(guide.median(result.params).values()))
    np.testing.assert_allclose(found, posterior(columns)[0], atol=1e-3)


def test_several_outputs_have_the_exact_means():
    gp, y = fixed(num_outputs=7), Y[:, None] * np.arange(7)
    svi = NatGradSVI(model_of(gp, lambda f: dist.Normal(f, 0.1).to_event(1)), gp.guide)
    result = run(svi, 100, y)
    assert svi.report(result).converged
    expected = design()[0] @ posterior(design()[0], y)[0]
    np.testing.assert_allclose(gp.predict(result.params, X)[0], expected, atol=1e-3)


def test_classes_with_a_prior_on_the_kernel():
    priors = {"kernel.lengthscale": dist.LogNormal(), "kernel.variance": dist.LogNormal(2.0)}
    gp = SparseGP("f", rbf(), INDUCING[::4], priors=priors, num_outputs=2)
    labels = np.digitize(X[:, 0] + 0.3 * NOISE[:, 0], [-1, 1])
    model = model_of(gp, lambda f: dist.Categorical(logits=jnp.pad(f, ((0, 0), (1, 0)))))
    guide = autoguide(model, gp)
    params = run(NatGradSVI(model, guide), 30, labels).params
    with pytest.raises(ValueError, match=r"guide\.median"):
        gp.predict(params, X)
    logits = np.pad(gp.predict(params | guide.median(params), X)[0], ((0, 0), (1, 0)))
    assert np.mean(logits.argmax(1) == labels) > 0.88


def test_minibatches_reach_the_optimum():
    gp = fixed()
    result = run(NatGradSVI(model_of(gp, batch=50), gp.guide), 2000)
    full = NatGradSVI(model_of(gp), gp.guide)
    loss = full.evaluate(full.init(KEY, X, Y, init_params=result.params), X, Y)
    assert loss == pytest.approx(-153.016, abs=0.2)


def test_memory_grows_by_a_few_numbers_a_row():
    gp, rows = SparseGP("f", rbf(), INDUCING), 4_000_000

    def model(x, y):
        observe("y", lambda f: dist.Poisson(jnp.exp(f)), gp.sample()(x), obs=y)

    svi = NatGradSVI(model, gp.guide, optax.adam(0.01))
    state, many = svi.init(KEY, X[:, 0], COUNTS), jax.ShapeDtypeStruct((rows,), float)
    compiled = jax.jit(svi.update).lower(state, many, many).compile()
    # K(Z, X), or the likelihood at its 20 nodes, would add 20 numbers a row for each copy.
    assert compiled.memory_analysis().temp_size_in_bytes < 30 * 8 * rows


def test_a_resumed_fit_is_identical():
    gp = SparseGP("f", rbf(), INDUCING[::2])
    schedule = optax.linear_schedule(0.01, 0.2, 70)
    svi = NatGradSVI(model_of(gp, batch=32), gp.guide, optax.adam(0.01), natgrad_lr=schedule)
    whole, halves = run(svi, 100), run(svi, 50, init_state=run(svi, 50).state)
    jax.tree.map(np.testing.assert_array_equal, whole.params, halves.params)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"kernel\.lengthscale"):
        SparseGP("f", rbf(), INDUCING, priors={"lengthscale": dist.LogNormal()})
    gp = fixed()
    svi = NatGradSVI(model_of(gp), gp.guide)
    with pytest.raises(ValueError, match=r"shape \(200, 2\)"):
        svi.init(KEY, np.c_[X, X], Y)
    with pytest.raises(ValueError, match=r"'y'.*7"):
        svi.init(KEY, X, np.where(np.arange(200) == 7, np.nan, Y))
