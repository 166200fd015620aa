"""A fit on a mesh is the one-device fit. JAX fixes its devices at start-up, so each set of devices
gets new processes, which run this file."""

import os
import pickle
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpyro.infer.autoguide import AutoMultivariateNormal, AutoNormal

from numpyro_natgrad import AutoHierarchicalNormal, NatGradSVI, sharding

ROOT = Path(__file__).parent.parent
ROWS, DEVICES = 2000, 4
RNG = np.random.default_rng(0)
X = RNG.standard_normal((ROWS, 3))
Y = (X.sum(1) + RNG.logistic(size=ROWS) > 0).astype(int)
UNEVEN = X[3:], Y[3:]


def logistic(x, y, batch=None):
    w = numpyro.sample("w", dist.Normal(0, 3).expand([3]).to_event(1))
    with numpyro.plate("rows", len(y), subsample_size=batch):
        x, y = numpyro.subsample(x, event_dim=1), numpyro.subsample(y, event_dim=0)
        numpyro.sample("y", dist.Bernoulli(logits=x @ w), obs=y)


def one_column(x, y):
    w = numpyro.sample("w", dist.Normal())
    numpyro.sample("y", dist.Bernoulli(logits=w * x), obs=y)


def grouped(group, y):
    with numpyro.plate("groups", 5):
        effects = numpyro.sample("effects", dist.Normal(numpyro.sample("mean", dist.Normal())))
    numpyro.sample("y", dist.Normal(effects[group]), obs=y)


def sparse_gp():
    import gpjax as gpx
    import paramax

    from numpyro_natgrad.gp import SparseGP, observe

    prior = gpx.gps.Prior(kernel=gpx.kernels.RBF(), mean_function=gpx.mean_functions.Zero())
    gp = SparseGP("f", paramax.non_trainable(prior), np.linspace(-2, 2, 5)[:, None])

    def model(x, y):
        f = gp.sample()
        with numpyro.plate("rows", len(y)):
            observe("y", lambda f: dist.Bernoulli(logits=f), f(x), obs=y)

    return model, gp.guide


def with_guide(model, family=AutoMultivariateNormal):
    return model, family(model)


# Each makes a model and its guide, and has their data.
PROBLEMS = {
    "uneven": (lambda: with_guide(logistic), UNEVEN),
    "sharded": (lambda: with_guide(partial(logistic, batch=100)), (X, Y)),
    "pandas": (lambda: with_guide(one_column, AutoNormal), (pd.Series(X[1:, 0]), pd.Series(Y[1:]))),
    "closed over": (lambda: with_guide(partial(logistic, *UNEVEN)), ()),
    "grouped": (
        lambda: with_guide(grouped, AutoHierarchicalNormal),
        (np.arange(ROWS) % 5, X[:, 0]),
    ),
    "gp": (sparse_gp, (X[1:, :1], Y[1:])),
}
IN_ONE_PROCESS, IN_TWO_PROCESSES = ["pandas", "closed over", "gp"], ["uneven", "sharded", "grouped"]


def fit(name, mesh=None, data=None):
    svi = NatGradSVI(*PROBLEMS[name][0](), mesh=mesh)
    data = data or PROBLEMS[name][1]
    return svi, svi.run(jax.random.key(0), 1000, *data, progress_bar=False)


def observe_fit(name, mesh):
    """What the tests look at, as plain values."""
    from benchmarks.mesh import compiled_step, exchanges

    data = PROBLEMS[name][1]
    if name == "sharded":
        rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        data = tuple(jax.make_array_from_callback(a.shape, rows, a.__getitem__) for a in data)
    svi, result = fit(name, mesh, data)
    step = compiled_step(svi, result.state, *data)
    layouts = step.input_shardings[0][1], step.args_info[0][1]
    found = {
        "fit": (result.params, result.losses, svi.report(result).steps),
        "median": jax.jit(svi.guide.median)(result.params) if name == "uneven" else None,
        "shares": [
            s.shard_shape(a.shape)[0] for s, a in zip(*map(jax.tree.leaves, layouts), strict=True)
        ],
        "exchanges": [tuple(each) for each in exchanges(step.as_text())],
        "program": step.as_text(),
    }
    if name == "uneven":
        state, loss = svi.update(svi.init(jax.random.key(0), *data), *data)
        found["own loop"] = loss, svi.evaluate(pickle.loads(pickle.dumps(state)), *data)
    if name == "sharded":
        found["pareto k"] = svi.diagnose(jax.random.key(1), result, *data).pareto_k
        idata = svi.to_arviz(jax.random.key(1), result, *data, num_samples=2)
        found["observed"] = idata.observed_data["y"].values
    return jax.device_get(found)


def fit_gpjax(mesh=None):
    """In several chunks, with the hyperparameters learnt."""
    import gpjax as gpx
    import optax

    from numpyro_natgrad import gp

    prior = gpx.gps.Prior(kernel=gpx.kernels.RBF(), mean_function=gpx.mean_functions.Zero())
    inducing = jax.numpy.linspace(-2, 2, 5)[:, None]
    family = gpx.variational_families.VariationalGaussian
    model = family(prior * gpx.likelihoods.Bernoulli(), inducing)
    data = gpx.Dataset(X[1:, :1], Y[1:, None].astype(float))
    with mock.patch.object(gp.chunks, "CHUNK_ENTRIES", 1000):
        options = {"optim": optax.adam(0.01), "num_iters": 5, "verbose": False, "mesh": mesh}
        model, history = gp.fit_natgrads(model=model, train_data=data, **options)
    return jax.device_get((jax.tree.leaves(model), history))


def main(output, address=None, rank=None):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", 1 if address else DEVICES)
    if address:
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    plain = Mesh(np.array(jax.devices()), ["rows"])
    explicit = jax.make_mesh((2, plain.size // 2), ("a", "b"))
    found = {}
    for name in IN_TWO_PROCESSES if address else IN_ONE_PROCESS:
        with jax.set_mesh(explicit if name == "sharded" else None):
            found[name] = observe_fit(name, plain if name == "uneven" else explicit)
    found["gpjax"] = fit_gpjax(plain if address else explicit)
    Path(output).write_bytes(pickle.dumps(found))


def run_processes(folder, *arguments):
    files = [folder / f"{index}.pickle" for index in range(len(arguments))]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, file, *more], env=environment | {"PYTHONHASHSEED": str(seed)}
        )
        # NumPyro orders the sites of its loss differently under these two.
        for seed, file, more in zip((1, 3), files, arguments, strict=False)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [pickle.loads(file.read_bytes()) for file in files]


def check(name, found):
    svi, result = fit(name)
    for each in found:
        params, losses, steps = each[name]["fit"]
        assert steps == svi.report(result).steps
        np.testing.assert_allclose(losses, result.losses, rtol=1e-10)
        for key, value in result.params.items():
            np.testing.assert_allclose(params[key], value, atol=1e-9)
        devices = DEVICES if len(found) == 1 else len(found)
        assert each[name]["shares"] == [-(-len(x) // devices) for x in PROBLEMS[name][1]]
        # No exchange is as large as a column.
        largest = max(size for _, size, _ in each[name]["exchanges"])
        assert largest < ROWS * 8
        if name == "uneven":
            np.testing.assert_allclose(each[name]["own loop"], result.losses[:2], rtol=1e-10)
            np.testing.assert_allclose(each[name]["median"]["w"], params["auto_loc"])


def check_gpjax(found):
    expected = fit_gpjax()
    for each in found:
        jax.tree.map(partial(np.testing.assert_allclose, atol=1e-9), each["gpjax"], expected)


def test_four_devices(tmp_path):
    [found] = run_processes(tmp_path, [])
    for name in IN_ONE_PROCESS:
        check(name, [found])
    check_gpjax([found])
    # Of a step's 37 draws, a device takes 10 to all the rows.
    program = found["closed over"]["program"]
    assert f"[10,{ROWS - 3}]" in program and f"[37,{ROWS - 3}]" not in program


def test_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    found = run_processes(tmp_path, [address, "0"], [address, "1"])
    for name in IN_TWO_PROCESSES:
        check(name, found)
    check_gpjax(found)
    first, second = (each["sharded"] for each in found)
    assert np.isfinite(first["pareto k"]) and first["pareto k"] == second["pareto k"]
    np.testing.assert_array_equal(first["observed"], Y)


def test_only_long_arrays_are_split():
    mesh = Mesh(np.array(jax.devices()[:1]), ["rows"])
    data = sharding.split_rows({"x": X, "scales": np.ones(3), "noise": 0.5}, mesh)
    assert [name for name in data if isinstance(data[name], sharding.Rows)] == ["x"]


def test_what_is_no_mesh_is_refused():
    with pytest.raises(TypeError, match=r"mesh must be a jax.sharding.Mesh.*got list"):
        NatGradSVI(*with_guide(logistic), mesh=jax.devices())


if __name__ == "__main__":
    main(*sys.argv[1:])
