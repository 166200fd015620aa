"""Fit a dense guide with every constraint rule, and print a Markdown table of the steps taken."""

import argparse
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from benchmarks import table
from benchmarks.cases import find_cases
from benchmarks.guides import GUIDES, read_gaussian
from benchmarks.problem import Problem
from benchmarks.scoring import screened_loss
from numpyro_natgrad import NatGradSVI
from numpyro_natgrad.core.rules import Rule, as_rule

NAMES = ["backoff", "projected", "proximal", "mirror_natural", "retraction", "unconstrained"]
MAX_DIM = 50
LEGEND = (
    "Steps until the fit passes (0.1 nat), checked at steps that are at most a fifth apart. "
    "In brackets, the final gap in nats of a fit that does not end with a pass."
)


class Switch(Rule):
    """Whichever rule is `chosen` when the program runs, so that they all share one compilation."""

    factor = 0.5
    chosen = NAMES[0]

    @property
    def count(self):
        return _from_host(lambda: as_rule(self.chosen).count)

    def move(self, slope, curvature, size):
        raise NotImplementedError("The chosen rule's own step is used.")

    def step(self, *args):
        index = _from_host(lambda: NAMES.index(self.chosen))
        return jax.lax.switch(index, [as_rule(name).step for name in NAMES], *args)


def _from_host(read):
    return io_callback(lambda: np.int32(read()), jax.ShapeDtypeStruct((), jnp.int32))


def fit(problem, svi, options):
    """Return the steps to a pass (None if the fit does not end with one) and the final gap."""

    def passes(state):
        gaussian = read_gaussian(svi.guide, state.params)
        return screened_loss(problem.scorer, gaussian, problem.target) <= problem.target

    state, first = svi.init(jax.random.key(options.seed), **problem.data), None
    checkpoints = np.geomspace(1, options.steps, 50).round()
    for step in range(1, options.steps + 1):
        state, _ = svi.update(state, **problem.data)
        is_over = options.natgrad_lr is None and svi.report(state).converged
        is_due = first is None and (is_over or step in checkpoints)
        if is_due and passes(state):
            first = step
        if is_over:
            break
    final = problem.scorer.loss(read_gaussian(svi.guide, state.params)) - problem.best_loss
    return (first if final <= problem.mark else None), final


def compare(problem, options):
    """Yield `fit`'s result for the default and then for each named rule."""

    def build(rule):
        guide = GUIDES["dense"](problem.model)
        return NatGradSVI(problem.model, guide, natgrad_lr=options.natgrad_lr, rule=rule)

    yield fit(problem, build(None), options)
    svi = build(switch := Switch())
    for name in NAMES:
        switch.chosen = name
        yield fit(problem, svi, options)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rules", description=__doc__)
    add = parser.add_argument
    add("--cases", type=Path, metavar="FOLDER", help="use its cases.py and reference.json")
    add("--only", type=lambda text: text.split(","), metavar="A,B", help="names of cases to run")
    add("--natgrad-lr", type=float, help="a fixed step size in place of the automatic one")
    add("--steps", type=int, default=500, help="the most steps of one fit (default 500)")
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    try:
        cases = find_cases(options.cases, options.only)
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))
    jax.config.update("jax_enable_x64", True)

    print(table.header(["case", "default", *NAMES]), flush=True)
    rows = []
    for case in cases:
        if (case.published_reference() or {}).get("dim", 0) >= MAX_DIM:
            continue
        problem = Problem(case, "dense")
        if problem.scorer.dim >= MAX_DIM:
            continue
        results = list(compare(problem, options))
        rows.append([steps for steps, _ in results])
        cells = [str(steps or f"({gap:.2g})") for steps, gap in results]
        print(table.line([case.name, *cells]), flush=True)
        jax.clear_caches()
    passes = [[steps for steps in column if steps] for column in zip(*rows, strict=True)]
    print(table.line([f"passes of {len(rows)}", *(str(len(steps)) for steps in passes)]))
    medians = (str(statistics.median_high(steps or ["none"])) for steps in passes)
    print(table.line(["median steps of those", *medians]), "", LEGEND, sep="\n")


if __name__ == "__main__":
    main()
