"""Measure NatGradSVI on minibatches of large data, and its memory with many latents."""

import argparse

import jax
import numpy as np

from benchmarks import large_models, table
from benchmarks.isolation import in_fresh_process, peak_bytes
from benchmarks.ours import Settings, run_natgrad
from benchmarks.peers import time_adam
from benchmarks.search import search_adam

# Nats from the full-batch optimum that count as reaching it.
TARGET = 1.0
# CPU seconds for the search over Adam's settings.
SEARCH_BUDGET = 300.0
CONJUGATE_STEPS = 5000


def logistic(options):
    """A million unscaled rows, 50 columns, batches of 1,000: time to within 1 nat."""
    x, y = large_models.logistic_data()
    model, data = large_models.logistic, large_models.on_device(x, y)
    scorer = large_models.LogisticScorer(x, y)
    search = search_adam("million_rows", model, data, "dense", scorer, TARGET, SEARCH_BUDGET)
    yield f"Adam ({search.setting}): gap {table.nats(search.best_loss)}"
    yield f"Adam's steps: {table.adam_steps(search)}"
    if options.search_only:
        return
    outcome = run_natgrad(model, data, Settings(seeds=options.seeds, steps=options.steps))
    gaps = [scorer.loss(fit.gaussian) for fit in outcome.fits]
    adam = time_adam(model, data, "dense", search, time_cold=False)
    yield from _describe(outcome.fits, gaps)
    yield f"Our whole run: {table.seconds(outcome.warm)} warm, {table.seconds(outcome.first)} first"
    yield f"Adam's steps, warm: {table.adam_warm(search, adam)}"
    if max(gaps) <= TARGET:
        yield f"Speed-up: {'' if search.passed else '> '}{adam.warm / outcome.warm:.1f}×"


def conjugate(options):
    """A conjugate regression, 50,000 rows, batches of 500: exact gap within 5,000 steps."""
    x, y = large_models.conjugate_data()
    settings = Settings(seeds=options.seeds, steps=CONJUGATE_STEPS, time_warm=False)
    fits = run_natgrad(large_models.conjugate, large_models.on_device(x, y), settings).fits
    exact = large_models.conjugate_posterior(x, y)
    yield from _describe(fits, [large_models.divergence(fit.gaussian, exact) for fit in fits])


def memory(options):
    """A diagonal guide over 100,000 latents: peak memory of the whole process."""
    settings = Settings("diagonal", seeds=1, steps=options.steps, time_warm=False)
    fit, peak = in_fresh_process(_fit_and_peak_bytes, _ManyLatents(), settings)
    yield f"{peak / 1e9:.2f} GB, {fit.steps:,} steps, converged: {fit.converged}"


class _ManyLatents:
    def load(self):
        return large_models.many_latents, {"y": np.random.default_rng(0).normal(3, 1.4, 100_000)}


def _fit_and_peak_bytes(model, data, settings):
    (fit,) = run_natgrad(model, data, settings).fits
    return fit, peak_bytes()


def _describe(fits, gaps):
    for seed, (fit, gap) in enumerate(zip(fits, gaps, strict=True)):
        yield f"Seed {seed}: gap {table.nats(gap)}, {fit.steps:,} steps, converged: {fit.converged}"


PARTS = {"logistic": logistic, "conjugate": conjugate, "memory": memory}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.minibatch", description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=50_000, help="for logistic and memory")
    parser.add_argument("--search-only", action="store_true", help="cache Adam's search and stop")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    only = "logistic" if options.search_only else options.only
    for part in [PARTS[only]] if only else PARTS.values():
        print(part.__doc__, end="\n\n")
        for text in part(options):
            print(f"- {text}", flush=True)
        print()


if __name__ == "__main__":
    main()
