"""How long NatGradSVI needs to come within the pass mark, which is sooner than it stops."""

import warnings
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.clock import median_seconds, timed
from benchmarks.guides import read_gaussian
from benchmarks.scoring import screened_loss

# Seconds of stepping after which a fit that has not passed is given up.
PATIENCE = 10.0


class TimeToPass(NamedTuple):
    passed: bool
    steps: int  # to pass; otherwise the steps that were run
    seconds: float  # for a whole warm `run` of those steps


def time_to_pass(svi, data, scorer, target, most_steps):
    """Resume one fit from checkpoint to checkpoint, then time a single run of as many steps."""

    def run(steps, state=None):
        return svi.run(jax.random.key(0), steps, progress_bar=False, init_state=state, **data)

    def passes(result):
        return screened_loss(scorer, read_gaussian(svi.guide, result.params), target) <= target

    state, done, spent = None, 0, 0.0
    with warnings.catch_warnings(action="ignore"):
        run(1, run(1).state)
        for steps in _checkpoints(most_steps):
            result, seconds = timed(lambda: run(steps - done, state))  # noqa: B023
            state, done, spent = result.state, steps, spent + seconds
            if passes(result):
                result, seconds = timed(lambda: run(steps))  # noqa: B023
                if passes(result):
                    if seconds < 1:
                        seconds = median_seconds(lambda _: run(steps))  # noqa: B023
                    return TimeToPass(True, steps, seconds)
            if spent > PATIENCE or (svi.natgrad_lr is None and svi.report(result).converged):
                break
    return TimeToPass(False, done, spent)


def _checkpoints(most_steps):
    """Each is a fifth later than the last, as Adam's are."""
    steps = 1.2 ** np.arange(np.log(most_steps) / np.log(1.2))
    return sorted({*steps.round().astype(int).tolist(), most_steps})
