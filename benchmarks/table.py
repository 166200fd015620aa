"""Write the results as Markdown."""

from functools import partial

LEGEND = """\
Gaps are in nats, for the worst seed; steps are for the median seed. Adam's gap is at the checkpoint
where it passed, or else its best. `>`: it had not passed, or NUTS had not finished, by then; the
ratios count only that much. `†`: Adam's search was cut short by its cost. `~`: extrapolated from
fewer steps. Moment errors are the worst mean's, in MCMC sds, and the range of sd over MCMC sd.
"To pass" is a warm run of the first seed that ends at its first pass, with its steps."""


def line(cells):
    return "| " + " | ".join(cells) + " |"


def header(titles):
    return line(titles) + "\n" + line(["---"] + ["---:"] * (len(titles) - 1))


def seconds(value, prefix=""):
    if value is None:
        return ""
    return prefix + (f"{1000 * value:.3g} ms" if value < 0.9995 else f"{value:,.1f} s")


def nats(gap):
    return f"{gap:.3f}" if abs(gap) < 10 else f"{gap:.3g}"


def columns(peers, time_warm, time_cold, with_moments, pass_rates=()):
    """Return, by title, the function that writes each column's cell for a row."""
    adam, nuts = "adam" in peers, "nuts" in peers
    candidates = [
        (True, "model", lambda row: row.name),
        (True, "dim", lambda row: str(row.dim)),
        (True, "gap", _gap),
        (True, "converged", lambda row: f"{sum(f.converged for f in row.fits)}/{len(row.fits)}"),
        (True, "steps", lambda row: f"{row.steps:,}" if row.fits else ""),
        (time_warm, "warm", lambda row: seconds(row.warm)),
        (time_cold, "cold", lambda row: seconds(row.cold)),
        *((True, f"to pass ({rate_name(r)})", partial(_to_pass, r)) for r in pass_rates),
        (adam, "Adam gap", lambda row: nats(row.adam_gap)),
        (adam, "Adam rate", lambda row: row.search.setting),
        (adam, "Adam steps", lambda row: adam_steps(row.search)),
        (adam and time_warm, "Adam warm", lambda row: adam_warm(row.search, row.adam)),
        (adam and time_cold, "Adam cold", _adam_cold),
        (nuts and time_warm, "NUTS warm", lambda row: _nuts(row.nuts, row.nuts.warm)),
        (nuts and time_cold, "NUTS cold", lambda row: _nuts(row.nuts, row.nuts.cold)),
        (with_moments, "moment errors", lambda row: _moments(row.moment_errors)),
        (with_moments, "best dense's", lambda row: _moments(row.best_dense_error)),
    ]
    return {title: cell for wanted, title, cell in candidates if wanted}


def adam_steps(search):
    return f"{'' if search.passed else '> '}{search.steps:,}{' †' if search.capped else ''}"


def adam_warm(search, times):
    return seconds(times.warm, "" if search.passed else "> ")


def rate_name(rate):
    return "default" if rate is None else f"natgrad_lr={rate:g}"


def _to_pass(rate, row):
    if (found := row.to_pass.get(rate)) is None:
        return ""
    return f"{seconds(found.seconds, '' if found.passed else '> ')} ({found.steps:,})"


def _gap(row):
    if not row.fits:
        return "**error**"
    return nats(row.gap) if row.passed else f"**{nats(row.gap)}** (fails)"


def _adam_cold(row):
    return seconds(row.adam.cold, "~" if row.adam.extrapolated else "")


def _nuts(times, value):
    return seconds(value, "> " if times.capped else "")


def _moments(errors):
    if errors is None:
        return ""
    low, high = errors["sd_ratio"]
    return f"{errors['mean_in_sds']:.2f}; {low:.2f}–{high:.2f}"
