"""Everything that is measured on one case."""

import math
import statistics
import traceback
from dataclasses import dataclass, field

import jax

from benchmarks.isolation import in_fresh_process, in_this_process
from benchmarks.ours import Fit, run_natgrad
from benchmarks.peers import AdamTimes, NutsTimes, time_adam, time_nuts
from benchmarks.search import Search

# A fit that says it has converged is wrong if its gap is over both this and the pass mark.
FALSE_CLAIM = 0.5


@dataclass
class Row:
    """One case's results. `fits` is empty if NatGradSVI raised an error."""

    name: str
    dim: int
    mark: float
    fits: list[Fit] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    warm: float | None = None
    cold: float | None = None
    bar_overhead: float | None = None
    to_pass: dict = field(default_factory=dict)
    moment_errors: dict | None = None
    best_dense_error: dict | None = None
    search: Search | None = None
    adam_gap: float | None = None
    adam: AdamTimes | None = None
    nuts: NutsTimes | None = None

    @property
    def gap(self):
        return max(self.gaps, default=math.inf)

    @property
    def passed(self):
        return self.gap <= self.mark

    @property
    def converged(self):
        return bool(self.fits) and all(fit.converged for fit in self.fits)

    @property
    def false_claims(self):
        limit = max(FALSE_CLAIM, self.mark)
        runs = zip(self.fits, self.gaps, strict=True)
        return sum(fit.converged and gap > limit for fit, gap in runs)

    @property
    def steps(self):
        return statistics.median_high(fit.steps for fit in self.fits) if self.fits else math.inf


def measure(problem, settings, peers, time_cold, nuts_cap):
    """Run NatGradSVI and the `peers` one after another, in fresh processes if `time_cold`."""
    case = problem.case
    # JAX cannot trace one NumPy array in both precisions in one process, and scores are float64.
    call = in_fresh_process if time_cold or not jax.config.jax_enable_x64 else in_this_process
    row = Row(case.name, problem.scorer.dim, problem.mark)
    try:
        outcome = call(run_natgrad, case, settings, problem.target)
    except Exception:
        traceback.print_exc()
    else:
        row.fits, row.warm, row.bar_overhead = outcome.fits, outcome.warm, outcome.bar_overhead
        row.to_pass = outcome.to_pass
        row.cold = outcome.first if time_cold else None
        row.gaps = [problem.scorer.loss(fit.gaussian) - problem.best_loss for fit in row.fits]
        if "mcmc" in problem.reference and math.isfinite(row.gap):
            row.moment_errors = _worst_moment_errors(problem, row.fits)
            row.best_dense_error = problem.reference.get("best_dense_error")
    if "adam" in peers:
        row.search = problem.adam
        row.adam_gap = row.search.best_loss - problem.best_loss
        if settings.time_warm:
            row.adam = call(time_adam, case, problem.family, row.search, time_cold)
    if "nuts" in peers and settings.time_warm:
        row.nuts = call(time_nuts, case, nuts_cap)
    return row


def _worst_moment_errors(problem, fits):
    errors = [problem.scorer.moment_errors(fit.gaussian, problem.reference["mcmc"]) for fit in fits]
    ratios = [ratio for error in errors for ratio in error["sd_ratio"]]
    return {
        "mean_in_sds": max(error["mean_in_sds"] for error in errors),
        "sd_ratio": [min(ratios), max(ratios)],
    }
