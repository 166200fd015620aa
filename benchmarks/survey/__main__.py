"""Time every interface beside its peers, each in a fresh process, and print Markdown tables."""

import argparse
import functools
import math
import traceback

import jax

from benchmarks import table
from benchmarks.guides import Gaussian
from benchmarks.isolation import in_fresh_process
from benchmarks.problem import Problem
from benchmarks.survey.plan import LARGE, PARTS, USUAL
from benchmarks.survey.watch import watched

MOST_GROWTH = 12
TITLES = ["call", "rows", "cold", "warm", "memory", "gap", "note"]
LEGEND = """\
The base case is `AutoMultivariateNormal` on defaults, in float64. A line that starts with ↳ is a
peer of the call above it; in brackets is its figure over ours, so more than 1× favours ours.
Memory is the growth of the process's peak up to the end of the first call. The gap is the nats
above the best dense Gaussian; for a learnt prior and for GPs, it is a peer's loss minus ours."""


@functools.cache
def measured(task, options, case, float32):
    """The task's `Watch`, or None if it raised. A peer of several calls runs once."""
    jax.config.update("jax_enable_x64", not float32)
    try:
        return in_fresh_process(watched, case, task, dict(options))
    except Exception:
        traceback.print_exc()
        return None


@functools.cache
def problem(case):
    return Problem(case, "dense")


def loss(watch, case):
    if isinstance(watch.fit, Gaussian):
        return problem(case).scorer.loss(watch.fit)
    return math.inf if math.isnan(watch.fit) else watch.fit


def gap(watch, block, ours):
    if watch.fit is None:
        return ""
    if not (block.is_gp or block.case.is_learnt):
        return table.nats(loss(watch, block.case) - problem(block.case).best_loss)
    return "" if ours is None else table.nats(watch.fit - ours.fit)


def line(title, watch, block, ours=None):
    if watch is None:
        return table.line([title, f"{block.case.rows:,}", "", "", "", "", "**error**"])
    cells = [table.seconds(watch.cold), table.seconds(watch.warm), f"{watch.memory / 1e6:.0f} MB"]
    if ours is not None:
        cells = [f"{c} ({ratio})" for c, ratio in zip(cells, ratios(watch, ours), strict=True)]
    return table.line([title, f"{block.case.rows:,}", *cells, gap(watch, block, ours), watch.note])


def ratios(watch, base, limit=math.inf):
    for figure in "cold", "warm", "memory":
        ratio = getattr(watch, figure) / getattr(base, figure)
        text = f"{ratio:.2g}×" if ratio < 10 else f"{ratio:,.0f}×"
        yield text if ratio <= limit else f"**{text}**"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", type=int, nargs="+", help="run only the lines with these rows")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()

    print(table.header(TITLES), flush=True)
    done = {}
    for block in (block for part in options.only for block in PARTS[part]):
        if options.rows and block.case.rows not in options.rows:
            continue
        title, *call = block.ours
        ours = done[title, block.case.rows] = measured(*call, block.case, block.float32)
        print(line(title, ours, block), flush=True)
        for title, *call in [] if options.no_peers else block.peers:
            peer = measured(*call, block.case, block.float32)
            print(line(f"↳ {title}", peer, block, ours), flush=True)
    print("", LEGEND, sep="\n")

    print(f"\nGrowth from {USUAL:,} rows to {LARGE:,}, in bold where it is over {MOST_GROWTH}×:\n")
    print(table.header(["call", "cold", "warm", "memory"]))
    for (title, rows), large in done.items():
        if rows == LARGE and large and (usual := done.get((title, USUAL))):
            print(table.line([title, *ratios(large, usual, MOST_GROWTH)]))


if __name__ == "__main__":
    main()
