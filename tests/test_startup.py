import threading
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, autoguide
from numpyro.infer.autoguide import AutoDelta, AutoGuideList, AutoMultivariateNormal, AutoNormal

from numpyro_natgrad.startup import (
    Inputs,
    StartError,
    captured,
    find_fault,
    initial_values,
    set_up_guide,
)

KEY = jax.random.key(3)
N = 8
X = np.linspace(-1, 1, N)
Y = 1 + 2 * X


def regression(x, y):
    # The names are out of alphabetical order, which a compiled loop would impose.
    w = numpyro.sample("w", dist.Normal(0, 10))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1))
    offset = numpyro.param("offset", 1)
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Normal(offset + w * x, sigma), obs=y)


def one_weight(likelihood):
    def model(x, y):
        w = numpyro.sample("w", dist.Normal())
        numpyro.sample("y", likelihood(w * x), obs=y)

    return model


def weight_guide(*_):
    scale = numpyro.param("scale", 0.1, constraint=constraints.positive)
    numpyro.sample("w", dist.Normal(numpyro.param("loc", 0.0), scale))


def changed(values, row, value):
    return np.where(np.arange(N) == row, value, values)


def start(model, guide, *args, loss=None, init_params=None):
    set_up_guide(guide, KEY, args, {}, init_params)
    find = partial(initial_values, model, guide, loss or Trace_ELBO())
    return jax.jit(lambda inputs: find(KEY, inputs.args, {}, init_params))(Inputs.of(args, {}))


def guide_list(model):
    guide = AutoGuideList(model)
    guide.append(AutoNormal(handlers.block(handlers.seed(model, 0), expose=["w"])))
    guide.append(AutoDelta(handlers.block(handlers.seed(model, 0), expose=["sigma"])))
    return guide


def configured(model):
    return handlers.infer_config(AutoNormal(model), lambda site: {"natgrad": False})


def in_closure(model):
    inner = AutoNormal(model)
    return lambda *args: inner(*args)


def out_of_sight(model):
    holder = SimpleNamespace(guide=AutoNormal(model))
    return lambda *args: holder.guide(*args)


@pytest.mark.parametrize(
    "make_guide", [AutoMultivariateNormal, guide_list, configured, in_closure, out_of_sight]
)
def test_start_is_that_of_svi(make_guide):
    def model(x, y):
        handlers.substitute(regression, {"offset": 1.0})(x, y)

    svi = SVI(model, make_guide(model), optax.adam(0.1), Trace_ELBO())
    state = svi.init(KEY, X, Y)
    guide = make_guide(model)
    found = start(model, guide, X, Y)
    expected = svi.get_params(state)
    assert found.params.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found.params[name], value, rtol=1e-12)
        free = found.transforms[name].inv(value)
        np.testing.assert_allclose(free, svi.optim.get_params(state.optim_state)[name], atol=1e-12)
    assert found.rng_key == state.rng_key
    assert found.mutable_state is None
    SVI(model, guide, optax.adam(0.1), Trace_ELBO()).init(KEY, X, Y)


def test_set_up_is_one_program_and_leaves_a_usable_guide(caplog):
    def model(x, y):
        w = numpyro.sample("w", dist.Uniform(-3 * jnp.ones(3), 3).to_event(1))
        mean = numpyro.deterministic("mean", w.sum() * jnp.tanh(x))
        numpyro.sample("y", dist.Normal(mean), obs=y)

    guide, initialize_model = AutoNormal(model), autoguide.initialize_model
    with jax.log_compiles():
        set_up_guide(guide, KEY, (X, Y), {})
        set_up_guide(guide, KEY, (X, Y), {})
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) <= 3
    assert autoguide.initialize_model is initialize_model
    params = start(model, guide, X, Y).params
    median = jax.jit(guide.median)(params)
    np.testing.assert_allclose(median["mean"], median["w"].sum() * np.tanh(X))
    assert jax.jit(guide.sample_posterior)(KEY, params)["w"].shape == (3,)
    predict = Predictive(model, guide=guide, params=params, num_samples=2)
    assert jax.jit(predict)(KEY, X, None)["y"].shape == (2, N)


def test_set_up_inside_transformations_leaves_no_tracer():
    guide = AutoMultivariateNormal(regression)

    def step(key, y):
        set_up_guide(guide, key, (X, y), {})
        return initial_values(regression, guide, Trace_ELBO(), key, (X, y), {}).params

    jax.jit(jax.vmap(step))(jax.random.split(KEY), np.stack([Y, Y]))
    assert list(jax.jit(guide.median)(start(regression, guide, X, Y).params)) == ["sigma", "w"]


def test_set_up_of_a_model_that_closes_over_a_tracer():
    @jax.jit
    def fit(y):
        model = partial(regression, X, y)
        guide = AutoNormal(model)
        set_up_guide(guide, KEY, (), {})
        return initial_values(model, guide, Trace_ELBO(), KEY, (), {}).params

    assert np.isfinite(fit(Y)["w_auto_loc"])


def test_set_up_takes_pandas_and_lists():
    def needs_values(x, y):
        regression(x.values, y)

    start(regression, AutoNormal(regression), pd.Series(X), list(Y))
    set_up_guide(AutoNormal(needs_values), KEY, (pd.Series(X), Y), {})


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, changed(Y, 5, np.nan), "site 'y'.*observation is not finite.*row 5"),
        (changed(X, 2, np.nan), Y, "site 'y'.*loc of Normal is NaN.*row 2"),
        (X, Y[:, None], r"'y'.*\(8, 1\).*\(8,\)"),
        (X[:0], Y[:0], "no rows"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_failed_set_up_names_the_site_and_is_undone(x, y, message):
    guide = AutoNormal(regression)
    before = repr(vars(guide))
    with pytest.raises(StartError, match=message):
        set_up_guide(guide, KEY, (x, y), {})
    assert repr(vars(guide)) == before


def test_masked_nan_is_no_fault():
    def model(x, y, mask):
        with handlers.mask(mask=mask):
            numpyro.sample("y", dist.Normal(numpyro.param("loc", 0.5) * x), obs=y)
        numpyro.sample("w", dist.Normal())

    y, mask = changed(Y, 5, np.nan), np.arange(N) != 5
    guide = AutoNormal(model)
    params = start(model, guide, X, y, mask).params
    gradient = jax.jit(jax.grad(lambda p, *data: Trace_ELBO().loss(KEY, p, model, guide, *data)))
    without = gradient(params, X[mask], y[mask], mask[mask])
    np.testing.assert_allclose(gradient(params, X, y, mask)["loc"], without["loc"])
    message = find_fault(model, guide, params, KEY, (X, changed(y, 6, np.inf), mask), {})
    assert "1 of 8 rows, first at row 6" in message


def test_parameters_are_strong_floats_and_mutable_state_is_kept():
    def model():
        numpyro.param("a", 1)
        numpyro.param("b", [1, 2])
        numpyro.param("net", lambda key: {"w": jax.random.normal(key, (2,))})
        numpyro.primitives.mutable("count", {"value": 0})

    given = {"net": {"w": np.array([3, 4])}}
    found = start(model, lambda: None, init_params=given)
    assert all(p.dtype == float and not p.weak_type for p in jax.tree.leaves(found.params))
    assert found.params["b"].tolist() == [1, 2]
    assert found.params["net"]["w"].tolist() == [3, 4]
    assert found.mutable_state == {"count": {"value": 0}}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"auto_loc": np.zeros(1), "w": 0.0}, r"\['auto_loc', 'w'\].*\['loc', 'scale'\]"),
        ({"loc": np.zeros(3)}, r"'loc'.*\(3,\).*\(\)"),
    ],
)
def test_wrong_init_params(given, message):
    with pytest.raises(StartError, match=message):
        start(one_weight(dist.Normal), weight_guide, X, Y, init_params=given)


def test_omitted_latent():
    def model():
        numpyro.sample("flat", dist.ImproperUniform(constraints.real, (), ()))

    with pytest.raises(StartError, match="'flat' is missing from the guide"):
        start(model, weight_guide)


def test_discrete_latent():
    def model():
        w = numpyro.sample("w", dist.Normal())
        numpyro.sample("z", dist.Bernoulli(logits=w), infer={"enumerate": "parallel"})

    start(model, weight_guide, loss=TraceEnum_ELBO())
    for guide in (weight_guide, AutoNormal(model)):
        with pytest.raises(StartError, match="'z' is a discrete latent"):
            start(model, guide)


def test_observation_shapes():
    def scalar(x, y):
        numpyro.sample("y", dist.Normal(numpyro.sample("w", dist.Normal())), obs=y)
        numpyro.factor("penalty", -x)

    def crossed(x, y):
        w = numpyro.sample("w", dist.Normal())
        with numpyro.plate("columns", N), numpyro.plate("rows", N):
            numpyro.sample("y", dist.Normal(w * x), obs=y)

    def column_mean(x, y):
        w = numpyro.sample("w", dist.Normal())
        with numpyro.plate("rows", N):
            numpyro.sample("y", dist.Normal(w * x[:, None]), obs=y)

    for model in (scalar, crossed):
        start(model, weight_guide, X, Y[:, None])
    start(one_weight(dist.Normal), weight_guide, X, 0.0)
    for model, y in ((one_weight(dist.Normal), Y[:, None]), (column_mean, Y)):
        with pytest.raises(StartError, match=r"'y'.*\(8, 1\)"):
            start(model, weight_guide, X, y)


def test_plates_must_share_a_name():
    def local(plate):
        with numpyro.plate(plate, N, subsample_size=2):
            numpyro.sample("z", dist.Normal())

    start(partial(local, "rows"), partial(local, "rows"))
    with pytest.raises(StartError, match=r"'z'.*'rows'.*'data'"):
        start(partial(local, "rows"), partial(local, "data"))


def poisson(mean):
    return dist.Poisson(jnp.exp(mean))


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (poisson, changed(np.ones(N), 4, -1), "support of Poisson.*row 4: -1"),
        (poisson, changed(np.ones(N), 4, 1.5), "support of Poisson.*row 4: 1.5"),
        (dist.BernoulliLogits, np.sign(X), "support of Bernoulli.*4 of 8 rows, first at row 0"),
        (lambda mean: dist.Normal(mean, X), Y, "scale of Normal is outside.*row 0"),
        (dist.Normal, changed(Y, 1, 1e200), "log density is not finite.*row 1"),
        (lambda mean: dist.Normal(jnp.sqrt(0 * mean)), Y, "gradient with respect to 'w'"),
    ],
)
def test_explanations(likelihood, y, message):
    model = one_weight(likelihood)
    with pytest.raises(StartError, match=f"site 'y'.*{message}"):
        raise StartError(find_fault(model, weight_guide, {}, KEY, (X, y), {}))


def test_traced_observations_outside_the_support_give_an_infinite_loss():
    loss = jax.jit(partial(Trace_ELBO().loss, KEY, {}, one_weight(poisson), weight_guide))
    assert loss(X, np.full(N, 1.5)) == np.inf


def test_explanation_of_parameters_and_of_rows_outside_the_batch():
    def model(y):
        w = numpyro.sample("w", dist.Normal())
        with numpyro.plate("rows", N, subsample_size=1):
            numpyro.sample("y", dist.Normal(w), obs=numpyro.subsample(y, 0))

    def explain(params, y):
        return find_fault(model, weight_guide, params, KEY, (y,), {})

    assert "row 6" in explain({}, changed(Y, 6, np.nan))
    assert "'loc' is not finite" in explain({"loc": np.nan}, Y)
    assert "'scale' is not strictly inside" in explain({"scale": 0.0}, Y)


def test_inputs_trace_arrays_and_keep_the_rest():
    def check(inputs):
        *traced, size, name, frame = inputs.args
        assert all(isinstance(value, jax.core.Tracer) for value in traced)
        assert (size, name) == (3, "a") and isinstance(frame, pd.DataFrame)
        assert list(inputs.kwargs["columns"]) == ["b", "a"]

    args = (X, 0.5, pd.Series(X), pd.Index([1, 2]), [[1, 2.0]], 3, "a", pd.DataFrame({"x": X}))
    jax.jit(check)(Inputs.of(args, {"columns": {"b": X, "a": None}}))
    assert Inputs.of(args, {}).converted and not Inputs.of((X, 0.5), {}).converted


@dataclass
class Settings:
    scale: float
    link: object = lambda x: x


def test_signatures():
    def of(*args):
        return Inputs.of(args, {}).signature

    assert hash(of(X, 0.5, Settings(1.0))) == hash(of(jnp.asarray(Y), 1.5, Settings(1.0)))
    assert len({of(X), of(X[1:]), of(X.astype("f4")), of(1), of(True), of(2), of(1.0)}) == 7
    frame, settings, labels = pd.DataFrame({"x": X}), Settings(1.0), np.array(["a", "b"])
    before = [of(value) for value in (frame, settings, labels)]
    assert before == [of(frame.copy()), of(Settings(1.0)), of(labels.copy())]
    frame.loc[0, "x"], settings.scale, labels[0] = 7.0, 2.0, "c"
    assert not {of(frame), of(settings), of(labels)} & set(before)
    lock = threading.Lock()
    assert of(lock) == of(lock)


def test_constant_inputs_are_untouched_and_go_by_content():
    args = (pd.Series(X), X.copy(), [1, 2], {"x": jnp.asarray(X)})
    inputs = Inputs.constant(args, {})
    assert not jax.tree.leaves(inputs)
    assert all(found is given for found, given in zip(inputs.args, args, strict=True))
    assert inputs.signature == Inputs.constant(args, {}).signature
    args[1][3] = 9.0
    assert inputs.signature != Inputs.constant(args, {}).signature


def test_captured_follows_data_but_not_counters():
    notebook = {"y": Y, "data": {"x": X}, "calls": 0}
    source = "def helper(): return y, data\ndef model():\n global calls; calls += 1; helper()"
    exec(source, notebook)
    guide = AutoNormal(handlers.seed(partial(notebook["model"]), 0))
    seen = [captured(guide)]
    notebook["model"]()
    assert captured(guide) == seen[0]
    notebook["y"] = Y.copy()
    seen.append(captured(guide))
    notebook["y"][:] = 0
    seen.append(captured(guide))
    notebook["data"]["x"] = X.copy()
    assert len({*seen, captured(guide)}) == 4
