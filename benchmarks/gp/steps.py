"""Time per step."""

from functools import partial

import numpy as np

from benchmarks.clock import timed
from benchmarks.gp import fits

# Inducing points: the batch size, and the steps that are timed.
SIZES = {64: (256, 600), 256: (1024, 30), 512: (2048, 14)}
ROWS = 20_000
REPEATS = 3
# The size at which an objective that is not the ELBO is timed.
OTHER_OBJECTIVE_SIZE = 256


def tempered(model, data):
    return fits.negative_elbo(model, data) - 0.1 * model.prior_kl()


def step_milliseconds(steps, *runs):
    """For each `run(num_iters=...)`, the cost of one more step once it is compiled.

    The runs take turns, so that a slow spell of the machine does not fall on one of them.
    """
    calls = [partial(run, num_iters=count) for run in runs for count in (1, 1 + steps)]
    # The first round compiles, so it is never the quickest.
    seconds = np.min([[timed(call)[1] for call in calls] for _ in range(1 + REPEATS)], 0)
    return 1e3 * (seconds[1::2] - seconds[::2]) / steps


def against_gpjax(sizes):
    fits.print_header(
        "Time per step. Ratios are GPJax's time over ours.",
        *("inducing", "family", "GPJax ms", "fused ms", "ratio", "with `objective` given"),
    )
    for size in sizes:
        for family in fits.FAMILIES:
            _compare(size, family, family)
        _compare(size, "whitened, Bernoulli", is_binary=True)
    if OTHER_OBJECTIVE_SIZE in sizes:
        _compare(OTHER_OBJECTIVE_SIZE, "whitened, tempered KL term", objective=tempered)


def _compare(size, label, family="whitened", is_binary=False, objective=fits.negative_elbo):
    (batch, steps), data = SIZES[size], fits.synthetic(ROWS, is_binary)
    model = fits.build(family, data.X[:size], is_binary)
    theirs, ours = (partial(fit, model, data, batch_size=batch) for fit in (fits.theirs, fits.ours))
    runs = [partial(theirs, objective=objective), partial(ours, objective=objective)]
    base, given, *fused = step_milliseconds(steps, *runs, *[ours] * (objective is not tempered))
    cells = (f"{fused[0]:.3g}", f"{base / fused[0]:.1f}x") if fused else ("", "")
    fits.print_row(size, label, f"{base:.3g}", *cells, f"{base / given:.1f}x")


def sparse_gp_against_fused(sizes):
    fits.print_header(
        "Time per step of `SparseGP`, and its ratio to the fused path's.",
        *("inducing", "method", "`SparseGP` ms", "ratio"),
    )
    data = fits.synthetic(ROWS)
    for size in sizes:
        batch, steps = SIZES[size]
        for method, name in ("salimbeni", "whitened"), ("dual", "dual"):
            family = fits.build(name, data.X[:size])
            fused, own = step_milliseconds(
                steps,
                partial(fits.ours, family, data, batch_size=batch),
                fits.in_numpyro(family, data, batch, method)[1],
            )
            fits.print_row(size, method, f"{own:.3g}", f"{own / fused:.1f}x")
