"""What the survey runs: a base case, and one factor changed at a time."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.survey import afterwards, fitting, processes, rivals
from benchmarks.survey.wages import Wages

SMALL, USUAL, LARGE = 100, 1000, 10_000
RULES = [
    "backoff",
    "projected",
    "proximal",
    "mirror_expectation",
    "mirror_natural",
    "retraction",
    "unconstrained",
]
FIXED_STEPS = 200
# With its bar, a first `SVI.run` of 10,000 steps would take a tenth of the whole survey.
BAR_STEPS = 2000


class Entry(NamedTuple):
    title: str
    task: Callable
    options: tuple


class Block(NamedTuple):
    """One call of ours, and its peers on the same rows."""

    ours: Entry
    peers: list[Entry]
    case: Wages = Wages(USUAL)
    float32: bool = False
    is_gp: bool = False


def entry(title, task, **options):
    return Entry(title, task, tuple(options.items()))


def at_both_sizes(ours, *peers, peers_too=True, is_gp=False):
    sizes = {USUAL: list(peers), LARGE: list(peers) if peers_too else []}
    return [Block(ours, others, Wages(rows), is_gp=is_gp) for rows, others in sizes.items()]


RUN, ADAM = entry("`run`", fitting.run), entry("Adam", fitting.adam_run)
RIVALS = [
    ADAM,
    entry("NUTS", rivals.nuts),
    entry("Pathfinder", rivals.pathfinder),
    entry("BlackJAX full-rank", rivals.full_rank),
]
GPJAX_FIT = entry("GPJax", processes.fit_natgrads, gpjax=True)

PARTS = {
    "run": [Block(RUN, RIVALS, Wages(rows)) for rows in (SMALL, USUAL, LARGE)],
    "float32": [Block(entry("`run`, float32", fitting.run), [ADAM], float32=True)],
    "guides": [
        Block(
            entry(f"`run`, {family} guide", fitting.run, family=family),
            [entry("Adam", fitting.adam_run, family=family)],
        )
        for family in fitting.FAMILIES
        if family != "dense"
    ],
    "rules": [Block(entry(f"`run`, {rule}", fitting.run, rule=rule), [ADAM]) for rule in RULES],
    "methods": [
        Block(
            entry(f"`run`, learnt prior, {method}", fitting.run, method=method),
            [ADAM],
            Wages(USUAL, is_learnt=True),
        )
        for method in ("salimbeni", "dual")
    ],
    "fixed": at_both_sizes(
        entry("`run`, `natgrad_lr=0.1`", fitting.run, natgrad_lr=0.1, steps=FIXED_STEPS), ADAM
    ),
    "bar": at_both_sizes(
        entry("`run`, progress bar", fitting.run, bar=True),
        entry("Adam", fitting.adam_run, bar=True, steps=BAR_STEPS),
        peers_too=False,
    ),
    "init": at_both_sizes(
        entry("`init`", fitting.init), entry("Adam", fitting.init, adam=True), peers_too=False
    ),
    "update": at_both_sizes(
        entry("`update` in a loop", fitting.update),
        entry("Adam", fitting.update, adam=True),
        peers_too=False,
    ),
    "arviz": at_both_sizes(
        entry("`to_arviz`", afterwards.to_arviz), entry("`Predictive`", afterwards.predictive)
    ),
    "diagnose": [
        *at_both_sizes(
            entry("`diagnose`", afterwards.diagnose),
            entry("`psis_diagnostic`", afterwards.pareto_k),
        ),
        *at_both_sizes(entry("`diagnose`, diagonal guide", afterwards.diagnose, family="diagonal")),
    ],
    "gp": [
        *at_both_sizes(entry("`fit_natgrads`", processes.fit_natgrads), GPJAX_FIT, is_gp=True),
        *at_both_sizes(entry("`SparseGP`, `run`", processes.sparse_gp), GPJAX_FIT, is_gp=True),
        *at_both_sizes(
            entry("`SparseGP.predict`", processes.predict),
            entry("GPJax", processes.gpjax_predict),
            is_gp=True,
        ),
    ],
}
