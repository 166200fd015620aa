"""A picture of a fit's progress."""

from typing import Any

import numpy as np

from numpyro_natgrad.report import Report
from numpyro_natgrad.state import NatGradState


def plot_progress(state: NatGradState) -> Any:
    try:
        from matplotlib import pyplot, ticker
    except ImportError as error:
        raise ImportError("plot_progress needs matplotlib: pip install matplotlib") from error

    outcome, history = Report.of(state).outcome, np.asarray(state.history)
    steps, losses, sizes, gaps = history[history[:, 0] > 0].T
    if not len(steps):
        raise ValueError("This state has no history: run records one, and update does not.")
    figure, axes = pyplot.subplots(3, sharex=True, figsize=(6.4, 5.6), layout="constrained")
    # Early losses are many orders of magnitude above the last, which may be of either sign.
    lowest = np.fmin.reduce(losses)
    panels = {
        f"loss − {lowest:.6g}".replace("− -", "+ "): losses - lowest,
        "natural step size": sizes,
        "estimated gap (nats)": gaps,
    }
    for axis, (label, values) in zip(axes, panels.items(), strict=True):
        axis.plot(steps, values, ".-", markersize=4, linewidth=1)
        axis.set_ylabel(label)
        axis.grid(alpha=0.3)
    for axis, values in zip(axes[::2], (losses - lowest, gaps), strict=True):
        axis.set_yscale("asinh", linear_width=0.01)
        axis.set_ylim(0, 3 * values.max(initial=0.01, where=np.isfinite(values)))
    axes[1].set_ylim(0, 1.05)
    axes[2].set(xscale="log", xlabel="step")
    axes[2].xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if steps[-1] < 1000 else (1,)))
    axes[2].xaxis.set_minor_locator(ticker.NullLocator())
    axes[2].xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes[0].set_title(outcome)
    return figure
