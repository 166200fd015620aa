"""Sum up a table of results in a few lines."""

import math
from statistics import median

from benchmarks.table import rate_name

# Below this many dimensions a first fit is mostly compilation.
SMALL = 50


def summary(rows, pass_rates=()):
    """Yield the lines that sum up the table."""

    def count(test):
        return f"{sum(map(test, rows))} of {len(rows)}"

    yield f"Pass on every seed: {count(lambda row: row.passed)}"
    yield f"Within 1 nat or the pass mark: {count(lambda row: row.gap <= max(1, row.mark))}"
    yield f"Converged on every seed: {count(lambda row: row.converged)}"
    yield f"False claims of convergence: {sum(row.false_claims for row in rows)}"
    yield f"Errors or non-finite fits: {sum(math.isinf(row.gap) for row in rows)}"
    yield f"Median steps: {median(row.steps for row in rows):g}"
    if rows[0].search:
        yield f"Adam passes: {count(lambda row: row.adam_gap <= row.mark)}"
    for peer, kind, title in [
        ("adam", "warm", "Adam's time to pass"),
        ("adam", "cold", "10,000 Adam steps"),
        ("nuts", "warm", "NUTS"),
        ("nuts", "cold", "NUTS"),
    ]:
        if getattr(rows[0], peer) and any(getattr(row, kind) for row in rows):
            ratio = median(_speed_up(row, peer, kind) for row in rows)
            yield f"Median {kind} speed-up over {title} (0 where we fail): {ratio:.2f}×"
            if kind == "cold" and (small := [row for row in rows if row.dim < SMALL]):
                ratio = median(_speed_up(row, peer, kind) for row in small)
                yield f"The same over the {len(small)} cases under {SMALL} dimensions: {ratio:.2f}×"
    for rate in pass_rates:
        yield _race(rows, rate)
    if overheads := [row.bar_overhead for row in rows if row.bar_overhead is not None]:
        yield f"Median cost of the progress bar: {median(overheads):+.1%} ({len(overheads)} cases)"


def _speed_up(row, peer, kind):
    return getattr(getattr(row, peer), kind) / getattr(row, kind) if row.passed else 0.0


def _race(rows, rate):
    """Our time to pass against Adam's, which is a lower bound where Adam never passes."""
    ratios, decided, neither = {}, {}, []
    for row in rows:
        ours = row.to_pass.get(rate)
        passed = ours is not None and ours.passed
        ratios[row.name] = row.adam.warm / ours.seconds if passed else 0.0
        if row.search.passed:
            decided[row.name] = ratios[row.name]
        elif not passed:
            neither.append(row.name)
    ranked = sorted(decided, key=decided.get)
    described = [f"{name} {decided[name]:.2f}×" for name in ranked]
    slower = described[: sum(ratio < 1 for ratio in decided.values())]
    return (
        f"Time to pass ({rate_name(rate)}), Adam's over ours (0 where we fail): "
        f"median {median(ratios.values()):.2f}×; "
        f"worst where Adam passes: {described[0] if described else 'it never does'}; "
        f"slower than Adam: {', '.join(slower) or 'none'}; "
        f"neither passes: {', '.join(neither) or 'none'}"
    )
