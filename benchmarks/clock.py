"""Wall-clock timing of JAX work."""

import statistics
import time

import jax


def timed(work):
    """Return the result of `work()` and the seconds until it was ready."""
    began = time.perf_counter()
    result = jax.block_until_ready(work())
    return result, time.perf_counter() - began


def median_seconds(work, repeats=5, patience=1.0):
    """Return the median time of `work(0)`, `work(1)`, ..., with no new call after `patience`."""
    times = []
    while len(times) < repeats and sum(times) < patience:
        times.append(timed(lambda: work(len(times)))[1])
    return statistics.median(times)
