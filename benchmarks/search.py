"""How many steps the best setting of Adam needs to reach a loss. Cached: this is not a timing."""

import math
import time
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.adam import MAX_STEPS, SETTINGS, Adam
from benchmarks.cache import cached
from benchmarks.scoring import screened_loss

# Each checkpoint is a fifth later than the last.
CHECKPOINTS = np.geomspace(100, MAX_STEPS, 35).round().astype(int).tolist()
# CPU seconds of stepping for one case, all settings together.
BUDGET, EVERYDAY_BUDGET = 40.0, 10.0


class Search(NamedTuple):
    passed: bool
    steps: int  # to pass; otherwise the steps that were run, which are a lower bound
    capped: bool  # whether the budget ended the search
    setting: str  # the one that passed, or else came closest
    best_loss: float  # of that setting, at its best checkpoint
    final_loss: float  # the lowest among the settings' last iterates
    step_cost: float  # rough CPU seconds, only for planning how many steps to time


def search_adam(name, model, data, family, scorer, target=-math.inf, budget=BUDGET):
    """Advance every setting in step until one has a loss of at most `target`."""
    precision = "float64" if jax.config.jax_enable_x64 else "float32"
    key = f"adam/{name}_{family}_{precision}_{target:.2f}_{budget:g}"
    return Search(**cached(key, lambda: _race(Adam(model, data, family), scorer, target, budget)))


def _race(adam, scorer, target, budget):
    states = dict.fromkeys(SETTINGS, adam.start)
    closest = (math.inf, "none", adam.gaussian(adam.start))
    steps = total_steps = 0
    spent = 0.0
    passed = capped = False
    for checkpoint in CHECKPOINTS:
        stride = checkpoint - steps
        if steps and spent + stride * len(states) * spent / total_steps > budget:
            capped = True
            break
        for setting in list(states):
            began = time.process_time()
            states[setting] = adam.advance(states[setting], stride, setting)
            spent += time.process_time() - began
            total_steps += stride
            gaussian = adam.gaussian(states[setting])
            if not gaussian.is_finite():
                del states[setting]
                continue
            loss = screened_loss(scorer, gaussian, target)
            passed = loss <= target
            if passed or loss < closest[0]:
                closest = (loss, setting, gaussian)
            if passed:
                break
        steps = checkpoint
        if passed:
            break
    finals = [scorer.loss(adam.gaussian(state)) for state in states.values()]
    return Search(
        passed=passed,
        steps=steps,
        capped=capped,
        setting=closest[1],
        best_loss=scorer.loss(closest[2]),
        final_loss=min(finals, default=math.inf),
        step_cost=spent / total_steps,
    )._asdict()
