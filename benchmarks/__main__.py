"""Compare NatGradSVI with Adam and NUTS on real posteriors, and print a Markdown table."""

import argparse
from pathlib import Path

import jax

from benchmarks import table
from benchmarks.cases import SUITES, find_cases
from benchmarks.guides import GUIDES
from benchmarks.measure import measure
from benchmarks.ours import Settings
from benchmarks.problem import Problem
from benchmarks.summary import summary


def parse_arguments():
    def names(text):
        return text.split(",")

    def rates(text):
        return tuple(None if name == "auto" else float(name) for name in names(text))

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suite", choices=SUITES, default="regressions", help="which built-in models to run")
    add("--cases", type=Path, metavar="FOLDER", help="use its cases.py and reference.json")
    add("--guide", choices=GUIDES, default="dense", help="lowrank has no times and no peers")
    add("--only", type=names, metavar="A,B", help="names of the cases to run")
    add("--seeds", type=int, default=3)
    add("--peers", type=names, default="adam,nuts", help="adam, nuts, both (default) or none")
    add("--natgrad-lr", type=float, help="a fixed step size in place of the automatic one")
    add("--steps", type=int, help="the num_steps of run (50,000; everyday suite: 2,000)")
    add("--to-pass", type=rates, default=(), metavar="auto,0.1", help="natgrad_lrs to time to pass")
    add("--under", type=int, metavar="DIM", help="skip cases of this many dimensions or more")
    add("--float32", action="store_true", help="fit in float32; scores are always in float64")
    add("--no-cold", action="store_true", help="skip cold times, and so stay in one process")
    add("--no-timing", action="store_true", help="skip warm times too")
    add("--nuts-cap", type=float, default=6.0, metavar="SECONDS", help="of sampling (default 6)")
    options = parser.parse_args()
    if not (options.peers == ["none"] or set(options.peers) <= {"adam", "nuts"}):
        parser.error("--peers takes adam, nuts, adam,nuts or none")
    if options.guide == "lowrank":
        # Adam sets the mark for this guide, so there is nothing to race it to.
        options.peers, options.no_timing = [], True
    if options.to_pass and (options.float32 or options.no_timing or "adam" not in options.peers):
        parser.error("--to-pass needs float64, times and the peer adam")
    if options.steps is None:
        options.steps = 2000 if options.suite == "everyday" else 50_000
    if min(options.seeds, options.steps) < 1:
        parser.error("--seeds and --steps must be positive")
    try:
        return options, find_cases(options.cases, options.only, options.suite)
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))


def main():
    options, cases = parse_arguments()
    jax.config.update("jax_enable_x64", not options.float32)
    time_warm = not options.no_timing
    time_cold = time_warm and not options.no_cold
    fit = options.guide, options.seeds, options.steps, options.natgrad_lr
    settings = Settings(*fit, time_warm, time_cold, options.to_pass)
    with_moments = any("mcmc" in (case.published_reference() or {}) for case in cases)
    columns = table.columns(options.peers, time_warm, time_cold, with_moments, options.to_pass)

    print(table.header(columns), flush=True)
    rows = []
    for case in cases:
        problem = Problem(case, options.guide)
        if options.under and problem.scorer.dim >= options.under:
            continue
        rows.append(measure(problem, settings, options.peers, time_cold, options.nuts_cap))
        print(table.line(cell(rows[-1]) for cell in columns.values()), flush=True)
    if not rows:
        raise SystemExit(f"No case has under {options.under} dimensions.")
    print("", *(f"- {text}" for text in summary(rows, options.to_pass)), "", table.LEGEND, sep="\n")


if __name__ == "__main__":
    main()
