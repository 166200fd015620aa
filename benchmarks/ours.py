"""Fit and time NatGradSVI."""

import contextlib
import io
from typing import NamedTuple

import jax
import optax
from numpyro.infer import SVI, Trace_ELBO

from benchmarks.clock import median_seconds, timed
from benchmarks.guides import GUIDES, Gaussian, read_gaussian
from benchmarks.scoring import Scorer
from benchmarks.to_pass import TimeToPass, time_to_pass
from numpyro_natgrad import NatGradSVI

# The progress bar is timed on runs shorter than this, in seconds: its share is largest there.
SHORT_RUN = 1.0


class Settings(NamedTuple):
    family: str = "dense"
    seeds: int = 3
    steps: int = 50_000
    natgrad_lr: float | None = None
    time_warm: bool = True
    time_bar: bool = False
    pass_rates: tuple = ()  # the values of natgrad_lr whose time to pass is wanted


class Fit(NamedTuple):
    gaussian: Gaussian
    converged: bool
    steps: int


class Outcome(NamedTuple):
    fits: list[Fit]  # one for each seed
    first: float  # seconds from construction to the first result
    warm: float | None  # seconds for a whole `run` on an object that has run before
    bar_overhead: float | None  # extra time with the progress bar, as a share of `warm`
    to_pass: dict[float | None, TimeToPass]  # by natgrad_lr


def run_natgrad(model, data, settings, target=None):
    """Fit once for each seed, then time further runs. A loss of `target` or less passes."""

    def build(rate):
        optim = None if rate is None else optax.adam(0.01)
        return NatGradSVI(model, GUIDES[settings.family](model), optim, natgrad_lr=rate)

    def run(svi, seed, **options):
        options = {"progress_bar": False} | options
        return svi.run(jax.random.key(seed), settings.steps, **options, **data)

    def first_run():
        svi = build(settings.natgrad_lr)
        return svi, run(svi, 0)

    def summarise(result):
        report, gaussian = svi.report(result), read_gaussian(svi.guide, result.params)
        return Fit(gaussian, bool(report.converged), int(report.steps))

    (svi, result), first = timed(first_run)
    fits = [summarise(result)]
    for seed in range(1, settings.seeds):
        start = _starting_params(model, data, settings.family, seed)
        fits.append(summarise(run(svi, seed, init_params=start)))

    warm = bar_overhead = None
    if settings.time_warm:
        warm = median_seconds(lambda seed: run(svi, seed))
        if settings.time_bar and warm < SHORT_RUN:
            with contextlib.redirect_stderr(io.StringIO()):
                jax.block_until_ready(run(svi, 0, progress_bar=True))
                with_bar = median_seconds(lambda seed: run(svi, seed, progress_bar=True))
            bar_overhead = with_bar / warm - 1
    to_pass, scorer = {}, Scorer(model, data) if settings.pass_rates else None
    for rate in settings.pass_rates:
        tried = svi if rate == settings.natgrad_lr else build(rate)
        to_pass[rate] = time_to_pass(tried, data, scorer, target, settings.steps)
    return Outcome(fits, first, warm, bar_overhead, to_pass)


def _starting_params(model, data, family, seed):
    """Return where a new guide would start: a used one keeps the point that its first key drew."""
    svi = SVI(model, GUIDES[family](model), optax.identity(), Trace_ELBO())
    return svi.get_params(svi.init(jax.random.key(seed), **data))
