"""Peak memory of a process that takes a full-batch step and then predicts at every row."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks.gp import fits
from benchmarks.isolation import peak_bytes
from numpyro_natgrad.gp import predict

INDUCING = 64
ROWS = 200_000, 2_000_000


def measure(interface, rows):
    jax.config.update("jax_enable_x64", True)
    data = fits.synthetic(rows)
    family = fits.build("whitened", data.X[:INDUCING])
    if interface == "fit_natgrads":
        fitted, predictor = fits.ours(family, data, num_iters=1)[0], predict
    else:
        gp, fit = fits.in_numpyro(family, data)
        fitted, predictor = fit(1), gp.predict
    jax.block_until_ready(fitted)
    after_fit = peak_bytes() / 1e6
    predictor(fitted, data.X)
    sizes = data.X.nbytes + data.y.nbytes, rows * INDUCING * data.X.itemsize
    return *(size / 1e6 for size in sizes), after_fit, peak_bytes() / 1e6


def report():
    fits.print_header(
        f"Peak memory in MB, with {INDUCING} inducing points.",
        *("interface", "rows", "data", "K(Z, X), if held", "after the step", "after predicting"),
    )
    cases = [(interface, rows) for interface in ("fit_natgrads", "SparseGP") for rows in ROWS]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, context, max_tasks_per_child=1) as pool:
        futures = [pool.submit(measure, *case) for case in cases]
        for (interface, rows), future in zip(cases, futures, strict=True):
            fits.print_row(f"`{interface}`", f"{rows:,}", *(f"{x:,.0f}" for x in future.result()))
