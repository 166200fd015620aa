"""AutoHierarchicalNormal: its losses, its accuracy and speed against NUTS, and its growth."""

import argparse
import functools
import itertools
import statistics
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS, Trace_ELBO
from numpyro.infer.util import constrain_fn, log_density

from benchmarks import grouped_models, table
from benchmarks.cases import Case
from benchmarks.clock import median_seconds, timed
from benchmarks.isolation import in_fresh_process, peak_bytes
from numpyro_natgrad import AutoHierarchicalNormal, NatGradSVI

STEPS = 50_000
LOSS_CASES = "eight_schools_centered", "seeds", "radon_mn", "radon_all", "lsat", "glmm_poisson"
LOSS_DRAWS = 20_000
NUTS_CHUNK = 1000  # the warm-up is one chunk
WANTED_DRAWS = 400  # effective ones, of every global
# The reference goes on until it has this many, which pins a mean to 0.025 sd, or is out of time.
REFERENCE_DRAWS = 1600
REFERENCE_SECONDS = 30.0
GUIDE_DRAWS = 10_000


def _fits(model, data, seeds):
    """The first run's seconds, and a fit from a start of its own for each seed."""
    svi = NatGradSVI(model, AutoHierarchicalNormal(model))

    def run(seed, start=None):
        return svi.run(jax.random.key(seed), STEPS, progress_bar=False, init_params=start, **data)

    result, cold = timed(lambda: run(0))
    means = {name: x.shape for name, x in result.params.items() if name.endswith("loc")}

    def from_elsewhere(seed):
        rng = np.random.default_rng(seed)
        return run(seed, {name: rng.uniform(-2, 2, shape) for name, shape in means.items()})

    return svi, cold, [result, *map(from_elsewhere, range(1, seeds))], from_elsewhere


def _steps(svi, results):
    reports = [svi.report(result) for result in results]
    return ", ".join(f"{r.steps:,}{'' if r.converged else ' (not converged)'}" for r in reports)


def losses(options):
    yield table.header(["model", "worst loss", "best dense Gaussian", "steps"])
    for case in (Case(name, options.cases) for name in LOSS_CASES if options.cases):
        svi, _, results, _ = _fits(*case.load(), options.seeds)
        loss = jax.jit(functools.partial(_loss, svi))
        worst = max(float(loss(result.params)) for result in results)
        dense = case.published_reference()["best_loss"]["dense"]
        yield table.line([case.name, f"{worst:.2f}", f"{dense:.2f}", _steps(svi, results)])


def _loss(svi, params):
    def at(key):
        return Trace_ELBO().loss(key, params, svi.model, svi.guide)

    return jax.lax.map(at, jax.random.split(jax.random.key(9), LOSS_DRAWS), batch_size=20).mean()


def _flat(draws, names):
    return np.hstack([np.reshape(draws[name], (len(draws[name]), -1)) for name in names])


def _nuts(model, data, names):
    """Draws of these sites, their least effective number, and the warm seconds to enough."""
    kernel = NUTS(model)
    state = kernel.init(jax.random.key(0), NUTS_CHUNK, model_args=(), model_kwargs=data)

    def advance(state):
        def step(state, _):
            state = kernel.sample(state, (), data)
            values = constrain_fn(model, (), data, state.z)
            return state, {name: values[name] for name in names}

        return jax.lax.scan(step, state, length=NUTS_CHUNK)

    advance = jax.jit(advance).lower(state).compile()
    (state, _), warm_up = timed(lambda: advance(state))
    chunks, sampling, effective = [], 0.0, 0.0
    while effective < REFERENCE_DRAWS and sampling < REFERENCE_SECONDS:
        (state, chunk), seconds = timed(functools.partial(advance, state))
        chunks.append(_flat(chunk, names))
        draws, sampling = np.vstack(chunks), sampling + seconds
        effective = effective_sample_size(draws[None, :, _varies(draws)]).min()
    return draws, effective, warm_up + sampling * WANTED_DRAWS / effective


def _varies(draws):
    return draws.std(0) > 1e-12  # a correlation's Cholesky factor has fixed entries


def against_nuts(options):
    titles = "model, globals, steps, mean error, sd ratios, cold, warm, NUTS, speed-up, reference"
    yield table.header(titles.split(", "))
    loaders = {"radon_all": Case("radon_all", options.cases).load} if options.cases else {}
    ratios = []
    for name, load in (loaders | grouped_models.REAL).items():
        model, data = load()
        svi, cold, results, run = _fits(model, data, options.seeds)
        warm, guide = median_seconds(run), svi.guide
        names = [name for name in guide.median(results[0].params) if name not in guide.group_sites]
        reference, effective, needed = _nuts(model, data, names)
        draw = jax.jit(functools.partial(guide.sample_posterior, sample_shape=(GUIDE_DRAWS,)))
        kept = _varies(reference)
        ours = np.stack([_flat(draw(jax.random.key(1), r.params), names)[:, kept] for r in results])
        mean, sd = reference[:, kept].mean(0), reference[:, kept].std(0)
        error, spread = np.abs(ours.mean(1) - mean) / sd, ours.std(1) / sd
        ratios.append(needed / warm)
        accuracy = f"{error.max():.2f}", f"{spread.min():.2f}–{spread.max():.2f}"
        times = *map(table.seconds, (cold, warm, needed)), f"{ratios[-1]:.0f}×"
        size = results[0].params["auto_loc"].size
        yield table.line(
            [name, str(size), _steps(svi, results), *accuracy, *times, f"{effective:,.0f}"]
        )
    yield f"\nMedian speed-up: {statistics.median(ratios):.0f}×"


class _ManyGroups(NamedTuple):
    groups: int
    is_shuffled: bool

    def load(self):
        return grouped_models.many_groups(*self)


def _time_and_memory(model, data):
    svi = NatGradSVI(model, AutoHierarchicalNormal(model))

    def first_step():
        state = svi.init(jax.random.key(0), **data)
        svi.run(None, 1, init_state=state, progress_bar=False, **data)
        return state

    with warnings.catch_warnings(action="ignore"):
        state, first = timed(first_step)
    result, warm = timed(lambda: svi.run(None, STEPS, init_state=state, progress_bar=False, **data))
    peak, draw = peak_bytes(), svi.guide.median(result.params)
    gradient = jax.jit(jax.grad(lambda draw, data: log_density(model, (), data, draw)[0]))
    on_device = jax.device_put(data)
    alone = median_seconds(lambda _: gradient(draw, on_device), repeats=20, patience=5)
    return _steps(svi, [result]), warm / svi.report(result).steps, alone, warm, first, peak


def growth(options):
    titles = "groups, order, steps, per step, one gradient, fit, first step, peak memory"
    yield table.header(titles.split(", "))
    for order, count in itertools.product(("by group", "shuffled"), (1000, 10_000, 100_000)):
        case = _ManyGroups(count, order == "shuffled")
        steps, *times, peak = in_fresh_process(_time_and_memory, case)
        cells = f"{count:,}", order, steps, *map(table.seconds, times), f"{peak / 1e9:.2f} GB"
        yield table.line(cells)


PARTS = {"losses": losses, "nuts": against_nuts, "growth": growth}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.grouped", description=__doc__)
    parser.add_argument("--cases", type=Path, metavar="FOLDER", help="with posteriordb's models")
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    for part in [PARTS[options.only]] if options.only else PARTS.values():
        for line in part(options):
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
