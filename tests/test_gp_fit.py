"""`fit_natgrads` against GPJax's, and its interface."""

import inspect
import subprocess
import sys

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from gp_problems import DUAL, NOISE, PLAIN, WHITENED, X, dataset, frozen, loss_of, negative_elbo

from numpyro_natgrad.gp import chunks, fit_natgrads, predict, program, projection, triangular
from numpyro_natgrad.gp.signatures import signature

WAVE = np.sin(2 * X)
CASES = {
    "gaussian": (gpx.likelihoods.Gaussian, WAVE + 0.3 * NOISE),
    "bernoulli": (gpx.likelihoods.Bernoulli, WAVE + NOISE > 0),
    "poisson": (gpx.likelihoods.Poisson, np.round(np.exp(WAVE + 0.3 * NOISE))),
}


def problem(family=WHITENED, case="gaussian", **changes):
    likelihood, y = CASES[case]
    prior = gpx.gps.Prior(
        kernel=gpx.kernels.RBF(lengthscale=0.7), mean_function=gpx.mean_functions.Constant(0.1)
    )
    model = family(prior * likelihood(), jnp.linspace(-3, 3, 8)[:, None])
    settings = {"optim": optax.adam(0.01), "num_iters": 50, "verbose": False}
    return {"model": model, "train_data": dataset(y)} | settings | changes


def assert_same(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=1e-8), ours, theirs)


def tempered(weight):
    return lambda q, data: negative_elbo(q, data) + (weight - 1) * q.prior_kl()


@pytest.fixture
def compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    ("family", "case"), [(WHITENED, "gaussian"), (PLAIN, "poisson"), (DUAL, "bernoulli")]
)
def test_equals_gpjax(family, case):
    call = problem(family, case, objective=negative_elbo)
    assert_same(fit_natgrads(**call), gpx.fit_natgrads(**call))


def test_equals_gpjax_on_chunked_minibatches_with_a_schedule(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 8 * 20)
    monkeypatch.setattr(projection, "MAX_SOLVED", 2)
    monkeypatch.setattr(triangular, "MAX_WHOLE", 4)
    schedule = optax.linear_schedule(0.01, 0.3, 20)
    call = problem(batch_size=50, natgrad_lr=schedule, key=jax.random.key(3))
    assert_same(fit_natgrads(**call), gpx.fit_natgrads(objective=negative_elbo, **call))


def test_any_objective_equals_gpjax():
    call = problem(PLAIN, objective=tempered(0.5))
    assert_same(fit_natgrads(**call), gpx.fit_natgrads(**call))


def test_dual_family_optimises_the_objective():
    # Weighting the KL term by 4 has the same optimum as doubling the noise.
    data = dataset(CASES["gaussian"][1])
    call = {"train_data": data, "optim": optax.adam(0.01), "natgrad_lr": 0.25, "verbose": False}
    z = np.linspace(-3, 3, 6)
    model = frozen(DUAL, gpx.likelihoods.Gaussian(1.0), inducing=z)
    ours = fit_natgrads(model=model, objective=tempered(4.0), **call)[0]
    gram, cross = (np.exp(-((z[:, None] - x) ** 2) / 2) for x in (z, X[:, 0]))
    design = np.linalg.solve(gram + 1e-6 * np.eye(6), cross)
    np.testing.assert_allclose(ours.dual_matrix.value, design @ design.T / 4, atol=1e-8)


def test_has_gpjaxs_keywords_and_defaults():
    ours, theirs = (inspect.signature(f).parameters for f in (fit_natgrads, gpx.fit_natgrads))
    assert list(ours) == [*theirs, "mesh"]
    assert all(ours[k].default == theirs[k].default for k in set(theirs) - {"objective", "key"})


def test_second_call_compiles_nothing(compilations):
    fit_natgrads(**problem())
    call = problem(num_iters=70, natgrad_lr=np.float32(0.2))
    call["train_data"] = dataset(-WAVE)
    compilations.clear()
    fit_natgrads(**call | {"objective": lambda q, data: -gpx.objectives.elbo(q, data)})
    assert not compilations


def test_batch_larger_than_the_data_is_the_full_batch():
    assert_same(fit_natgrads(**problem(batch_size=500)), fit_natgrads(**problem()))


@pytest.mark.parametrize("family", [WHITENED, DUAL])
def test_predicts_in_chunks_what_gpjax_does(family, monkeypatch):
    model = fit_natgrads(**problem(family, "bernoulli" if family is DUAL else "gaussian"))[0]
    monkeypatch.setattr(chunks, "CHUNK_ENTRIES", 8 * 70)
    whole = eqx.filter_jit(lambda q: ((f := q.predict(jnp.asarray(X))).mean, f.variance))(model)
    assert_same(predict(model, X[:, 0]), whole)
    with pytest.raises(ValueError, match=r"shape \(8, 1\)"):
        predict(model, np.c_[X, X])
    with pytest.raises(ValueError, match="at least one row"):
        predict(model, X[:0])


def test_signature_sees_what_a_function_reads():
    def sign():
        return signature(lambda x: jax.jit(lambda y: y * weights)(x), np.ones(300))

    weights = np.ones(300)
    before = sign()
    assert sign() == before
    weights = np.where(np.arange(300) == 150, 2.0, 1.0)
    assert sign() != before
    assert signature(jax.lax.stop_gradient, 1.0) != signature(lambda x: x, 1.0)


def test_automatic_step_stops_at_the_optimum_and_leaves_frozen_parameters():
    call = problem(natgrad_lr=None, num_iters=3000, optim=optax.adamw(0.05))
    call["model"] = eqx.tree_at(
        lambda q: q.inducing_inputs, call["model"], replace_fn=paramax.non_trainable
    )
    model, history = fit_natgrads(**call)
    assert history.shape == (3000,) and history[-1] == history[2000]
    assert float(loss_of(model, call["train_data"])) == pytest.approx(
        float(history.min()), abs=0.05
    )
    assert history[-1] < history[1] - 100
    assert eqx.tree_equal(model.inducing_inputs, call["model"].inducing_inputs)


def test_memory_does_not_grow_with_the_rows(monkeypatch):
    class Measured(Exception):
        pass

    def measure(*args):
        compiled = program.advance.lower(*args).compile().compiled
        raise Measured(compiled.memory_analysis().temp_size_in_bytes)

    monkeypatch.setattr("numpyro_natgrad.gp.fit.advance", measure)
    rows = 4_000_000
    data = gpx.Dataset(jnp.zeros((rows, 1)), jnp.zeros((rows, 1)))
    with pytest.raises(Measured) as measured:
        fit_natgrads(**problem(train_data=data))
    # K(Z, X) alone would take 256 MB.
    assert measured.value.args[0] < 200e6


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"natgrad_lr": 0.0}, "above 0"),
        ({"natgrad_lr": float("nan")}, "above 0"),
        ({"natgrad_lr": 1.5}, "at most 1"),
        ({"natgrad_lr": optax.linear_schedule(0, 2, 20)}, "at step 11"),
        ({"batch_size": 0}, "batch_size"),
        ({"num_iters": 0}, "num_iters"),
        ({"backoff": 2.0}, "between 0 and 1"),
        ({"train_data": dataset(np.hstack([WAVE, WAVE]))}, r"shape \(200, 2\)"),
        ({"train_data": dataset(WAVE, np.c_[X, X])}, r"X has shape \(200, 2\)"),
        ({"train_data": dataset(np.where(X[7] == X, np.nan, WAVE))}, "y is not finite in row 7"),
        ({"train_data": dataset(WAVE, np.where(X[9] == X, np.nan, X))}, "X is not finite in row 9"),
        ({"case": "bernoulli", "train_data": dataset(np.sign(-X))}, "Bernoulli.* row 100"),
        ({"case": "poisson", "train_data": dataset(np.where(X > 0, 1.5, 1))}, "Poisson.* row 100"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        fit_natgrads(**problem(**changes))


def test_frozen_q_is_refused():
    with pytest.raises(ValueError, match="non_trainable"):
        fit_natgrads(**problem(model=paramax.non_trainable(problem()["model"])))


def test_skipped_steps_warn():
    call = problem(train_data=dataset(np.nan * WAVE), safe=False)
    with pytest.warns(RuntimeWarning, match="50 of 50 steps were skipped"):
        assert_same(fit_natgrads(**call)[0], call["model"])


def test_importing_the_package_does_not_import_gpjax():
    code = "import sys, numpyro_natgrad; sys.exit('gpjax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
