"""Whether a fit can be trusted: has the optimiser converged, and is the guide close?"""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jax import Array

from numpyro_natgrad.posterior.fitted import Fitted
from numpyro_natgrad.posterior.importance import MAX_PARETO_K, NUM_DRAWS, moments, weigh
from numpyro_natgrad.posterior.response import NoResponse, response_root
from numpyro_natgrad.posterior.sample import Sample
from numpyro_natgrad.report import Report

# Errors of 0.5 sd in a mean and 50% in an sd mislead. Estimates that are made from the guide's
# own draws understate them, so half as much is allowed.
MAX_MEAN_ERROR = 0.25
MAX_SD_FACTOR = 1.25
# Right sds can cost a few nats, since the guide has the least loss. Beyond this they overshoot.
MAX_RESPONSE_LOSS = 10.0
SITES_SHOWN = 8
# From here, small errors in each latent add up to a high k.
MANY_LATENTS = 100


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Each dict has the worst coordinate of each latent or deterministic site."""

    report: Report
    pareto_k: float  # 0 where the weights are equal to rounding
    efficiency: float  # the importance weights' effective sample size, over their number
    can_resample: bool  # whether those two allow importance sampling
    mean_error: dict[str, float]  # in sds, by importance sampling; empty without it
    sd_ratio: dict[str, float]  # the posterior's sd over the guide's, likewise
    linear_response: dict[str, float]  # that ratio by linear response; empty for a dense guide
    can_respond: bool  # whether linear response gives a Gaussian that the model supports
    is_dense: bool  # whether the guide is one Gaussian with a full covariance
    dim: int  # the number of latent values
    points: tuple[str, ...]  # the sites that the guide fixes at one value
    notes: tuple[str, ...]

    @property
    def converged(self) -> bool:
        """Whether the optimiser reached the best guide of its family."""
        return self.report.converged

    @property
    def close(self) -> bool:
        """Whether the guide passed every test of being close to the posterior."""
        return self.can_resample and not self._faults()

    @property
    def good(self) -> bool:
        return self.converged and self.close

    @property
    def advice(self) -> str:
        """The next thing to try; empty for a good fit."""
        if not self.converged:
            return self.report.advice
        if self.close:
            return ""
        if self.points:
            return "Use a guide with a spread, such as AutoMultivariateNormal."
        if any(map(_is_off, self.linear_response.values())):
            other = ', or pass correction="linear_response" to to_arviz' * self.can_respond
            return f"The guide leaves out correlations. Fit AutoMultivariateNormal{other}."
        if self.can_resample:
            return 'Pass correction="importance" to to_arviz.'
        first = "Reparameterise" if self.is_dense else "Fit AutoMultivariateNormal, reparameterise"
        advice = f"{first} the model (non-centre any hierarchy), or check against NUTS."
        if self.dim >= MANY_LATENTS:
            advice += " With so many latents, k is often high though each marginal is about right."
        return advice

    def _faults(self) -> list[str]:
        faults = []
        for name in self.linear_response | self.sd_ratio:
            found = []
            if _is_off(ratio := self.linear_response.get(name, 1)):
                found.append(f"{_describe(ratio)} (linear response)")
            elif _is_off(ratio := self.sd_ratio.get(name, 1)):
                found.append(_describe(ratio))
            if (error := self.mean_error.get(name, 0)) > MAX_MEAN_ERROR:
                found.append(f"mean off by up to {error:.2f} sd")
            if found:
                faults.append(f"{name}: {', '.join(found)}")
        return faults

    def __repr__(self) -> str:
        k = f"Pareto k {self.pareto_k:.2f}, effective draws {self.efficiency:.0%}"
        faults = self._faults()
        if self.points:
            guide = f"A point estimate of {', '.join(self.points)}, with no uncertainty."
        elif self.close:
            guide = f"Close to the posterior ({k})."
        elif self.can_resample:
            guide = f"Off at some sites, though importance sampling works ({k})."
        else:
            guide = f"Not shown to be close, as k is over {MAX_PARETO_K} ({k})."
        if len(faults) > SITES_SHOWN:
            faults[SITES_SHOWN:] = [f"and {len(faults) - SITES_SHOWN} more sites"]
        lines = [
            ("Verdict:", "Good." if self.good else "Do not rely on this fit as it is."),
            ("Optimiser:", self.report.outcome),
            ("Guide:", guide),
            *(("", fault) for fault in faults),
            *(("Note:", note) for note in self.notes),
            ("Next:", self.advice),
        ]
        return "\n".join(
            textwrap.fill(text, 88, initial_indent=f"{label:11}", subsequent_indent=" " * 11)
            for label, text in lines
            if text
        )


def diagnose(fitted: Fitted, key: Array, report: Report) -> Diagnosis:
    notes, root, identity = [], None, None
    is_gaussian = bool(fitted.program.binding.natural)
    is_dense = is_gaussian and fitted.gaussian_shape.is_one_dense
    if is_gaussian and not is_dense:
        try:
            root = response_root(fitted)
            identity = np.eye(len(root))  # lets one program make both kinds of draw
        except NoResponse as reason:
            notes.append(str(reason))
    sample = Sample(fitted, key, NUM_DRAWS, identity)
    weights = weigh(sample)
    if weights.is_imprecise:
        notes.append("Rounding blurs the importance weights: call numpyro.enable_x64().")

    mean_error, sd_ratio, response, can_respond = {}, {}, {}, False
    is_reliable, equal = weights.is_reliable, np.full(NUM_DRAWS, 1 / NUM_DRAWS)
    if is_reliable or root is not None:
        found = moments(sample, np.stack([equal, weights.normalised]))
    with np.errstate(all="ignore"):
        if is_reliable:
            shifts = {name: (m.mean[1] - m.mean[0]) / m.sd[1] for name, m in found.items()}
            mean_error = {
                name: float(np.fmax.reduce(abs(x), initial=0)) for name, x in shifts.items()
            }
            sd_ratio = _worst({name: m.sd[1] / m.sd[0] for name, m in found.items()})
        if root is not None:
            widened = Sample(fitted, key, NUM_DRAWS, root)
            wider = moments(widened, equal[None])
            response = _worst({name: wider[name].sd[0] / m.sd[0] for name, m in found.items()})
            can_respond = weigh(widened).elbo > weights.elbo - MAX_RESPONSE_LOSS
    if not can_respond and any(map(_is_off, response.values())):
        notes.append("Linear response overshoots here, so its largest figures are too large.")
    return Diagnosis(
        report,
        weights.pareto_k,
        weights.efficiency,
        is_reliable,
        mean_error,
        sd_ratio,
        response,
        can_respond,
        is_dense,
        sample.dim,
        weights.points,
        tuple(notes),
    )


def _worst(ratios: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Each site's ratio furthest from 1. A coordinate that is constant has NaN, and is left out."""
    padded = {name: np.append(ratio, 1) for name, ratio in ratios.items()}
    return {name: float(x[np.nanargmax(abs(np.log(x)))]) for name, x in padded.items()}


def _is_off(ratio: float) -> bool:
    return not 1 / MAX_SD_FACTOR <= ratio <= MAX_SD_FACTOR


def _describe(ratio: float) -> str:
    factor, fault = (ratio, "small") if ratio > 1 else (1 / ratio if ratio else np.inf, "large")
    return f"sd up to {factor:.1f} times too {fault}"
