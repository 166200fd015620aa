"""What a fit did, and why it ended."""

from dataclasses import dataclass

import jax

from numpyro_natgrad.core.iteration import MAX_MISSES, Progress
from numpyro_natgrad.state import NatGradState


class ConvergenceWarning(UserWarning):
    """A run ended short of its guide's optimum."""


@dataclass(frozen=True, repr=False)
class Report:
    converged: bool
    steps: int
    gap: float  # the estimated nats from the guide's optimum
    natural: tuple[str, ...]  # the parameters that took natural steps
    optax: dict[str, str]  # each other parameter, with the reason
    shortened: int  # steps that were taken at less than their size
    skipped: int  # steps that were not taken, as no share of them was sound
    advice: str  # why the fit has not converged; empty if it has
    refused: int = 0  # steps that were not taken, as their scheduled size was outside [0, 1]
    # For the dual method: each latent site, with None if q follows its prior and else the reason,
    dual: dict[str, str | None] | None = None
    stayed: int = 0  # and the steps in which some of q stayed put, or it would have left the cone
    may_be_improper: bool = False  # whether `advice` suspects the posterior

    @classmethod
    def of(cls, state: NatGradState) -> "Report":
        progress = jax.device_get(state.fit.progress)
        if progress.steps.ndim:
            raise ValueError(
                "This is a batch of fits. Pick one with jax.tree.map(lambda x: x[i], result)."
            )
        dual: dict[str, str | None] | None = None
        if following := state.roles.following:
            dual = {**dict.fromkeys(following.sites), **dict(following.reasons)}
        advice, may_be_improper = ("", False) if progress.is_converged else _advise(progress)
        return cls(
            converged=bool(progress.is_converged),
            steps=int(progress.steps),
            gap=float(progress.gap),
            natural=state.roles.natural,
            optax=dict(state.roles.optax),
            shortened=int(progress.shortened),
            skipped=int(progress.skipped),
            advice=advice,
            refused=int(progress.refused),
            dual=dual,
            stayed=int(progress.stayed),
            may_be_improper=may_be_improper,
        )

    @property
    def outcome(self) -> str:
        outcome = "Converged" if self.converged else "Not converged"
        steps = f"{self.steps:,} step{'s' * (self.steps != 1)}"
        gap = f"; estimated gap {self.gap:.2g} nats" if self.gap < float("inf") else ""
        return f"{outcome} after {steps}{gap}."

    @property
    def verdict(self) -> str:
        return f"{self.outcome} {self.advice}".rstrip()

    def __repr__(self) -> str:
        lines = [self.verdict, f"Natural steps: {', '.join(self.natural) or 'none'}"]
        lines += [f"Optax: {name} ({reason})" for name, reason in self.optax.items()]
        if self.dual is not None:
            follow = [name for name, reason in self.dual.items() if reason is None]
            lines.append(f"Follow their prior: {', '.join(follow) or 'none'}")
            lines += [f"Does not follow: {name} ({why})" for name, why in self.dual.items() if why]
        if self.stayed:
            lines.append(f"Steps in which following would have left the cone: {self.stayed}")
        if self.refused:
            lines.append(f"Steps refused, as natgrad_lr was not between 0 and 1: {self.refused}")
        if self.shortened or self.skipped:
            lines.append(f"Steps shortened: {self.shortened}; skipped: {self.skipped}")
        return "\n".join(lines)


def _advise(progress: Progress) -> tuple[str, bool]:
    """Why a fit has not converged, and whether that names an improper posterior as a cause."""
    if progress.refused:
        return "The natgrad_lr schedule must stay between 0 and 1.", False
    is_single = progress.gap.dtype.itemsize < 8
    float64 = "float64 is needed: call numpyro.enable_x64() at the start of the program."
    improper = "the posterior may be improper: look for flat priors that the data leave free."
    if progress.misses >= MAX_MISSES:
        lead = "No step could be taken. With a named rule, lower natgrad_lr or leave it out. "
        lead += "Otherwise the loss or its gradient is not finite, so"
        if is_single:
            return f"{lead} {float64} Failing that, {improper}", True
    elif progress.imprecise > 0:
        lead = "The guide is narrower in some direction than rounding can resolve, so"
    elif progress.skipped > progress.steps / 10:
        lead = "The loss is often not finite at the guide's draws. Look for a support that "
        lead += "depends on another latent site. Failing that,"
    else:
        lead = "Take more steps: pass this result's state as init_state to go on."
        if progress.optax_gap > progress.gap / 2:
            lead = "The Optax parameters have not settled: take more steps, or change optim."
        lead += " If that does not help,"
    return f"{lead} {float64 if is_single else improper}", not is_single
