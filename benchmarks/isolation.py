"""Run a measurement in a process that has compiled nothing yet."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
from numpyro import handlers
from numpyro.infer import init_to_uniform

# Imported once by a server that the processes are forked from, to save seconds on each.
PRELOADED = ["numpyro.infer", "optax", "pandas", "scipy.optimize"]


def in_fresh_process(measure, case, *args):
    """Return `measure(model, data, *args)` from a new process, with the data already loaded."""
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
    else:
        context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_work, jax.config.jax_enable_x64, measure, case, *args).result()


def in_this_process(measure, case, *args):
    """Return `measure(model, data, *args)`."""
    return measure(*case.load(), *args)


def peak_bytes():
    """Return the most memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _work(x64, measure, case, *args):
    jax.config.update("jax_enable_x64", x64)
    jax.config.update("jax_enable_compilation_cache", False)
    model, data = case.load()

    def call_model(key):
        handlers.substitute(handlers.seed(model, key), substitute_fn=init_to_uniform)(**data)

    # A model may read its data on its first call, which must not count as fitting.
    jax.eval_shape(call_model, jax.random.key(0))
    jax.clear_caches()
    return measure(model, data, *args)
