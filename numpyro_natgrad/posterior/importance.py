"""Importance weights of the guide's draws, and the moments that they imply."""

import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from numpyro_natgrad.posterior.chunks import gather
from numpyro_natgrad.posterior.keys import RESAMPLING, generator
from numpyro_natgrad.posterior.sample import Sample

# Pareto k then has a standard error of about 0.1.
NUM_DRAWS = 4000
# Above this, importance sampling needs an impractical number of draws (Vehtari et al. 2024).
MAX_PARETO_K = 0.7
# But k is the shape of the weights' tail and not its size, so it can be high for a guide that is
# all but exact. It is overruled where the effective sample size is this share of the draws.
AMPLE_EFFICIENCY = 0.95
# A log density is a long sum, and so is off by several units in its last place.
ROUNDING_ULPS = 8
# Log weights that vary by this many nats say something, whatever their precision.
NOTABLE_SPREAD = 0.1


class Weights(NamedTuple):
    normalised: np.ndarray
    pareto_k: float
    efficiency: float  # the effective sample size of the raw weights, over their number
    elbo: float  # the mean log weight
    is_imprecise: bool  # whether rounding alone makes the weights vary notably
    points: tuple[str, ...]  # the latent sites that the guide never varies

    @property
    def is_reliable(self) -> bool:
        return self.pareto_k < MAX_PARETO_K or self.efficiency >= AMPLE_EFFICIENCY


class Moments(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray


def weigh(sample: Sample) -> Weights:
    count = len(sample.keys)
    points = tuple(
        name
        for name, site in sample.first.items()
        if site.value.size and site.value.dtype.kind == "f" and (site.value == site.value[0]).all()
    )
    log_p, log_q = gather((chunk.log_densities for chunk in sample), count)
    log_weights = log_p.astype(float) - log_q
    # A point mass has no density, though its weights would look perfect.
    if points or not np.isfinite(log_weights.max()):
        return Weights(np.full(count, 1 / count), np.inf, 0.0, -np.inf, False, points)

    eps = np.finfo(log_p.dtype).eps
    rounding = ROUNDING_ULPS * eps * np.median(np.abs(log_p) + np.abs(log_q))
    is_equal = np.isfinite(log_weights).all() and log_weights.std() < min(
        rounding + eps**0.5, NOTABLE_SPREAD
    )
    weights = np.exp(log_weights - log_weights.max())
    efficiency = float(weights.mean() ** 2 / (weights**2).mean())
    weights = np.minimum(weights, count**0.5 * weights.mean())  # Ionides (2008)
    pareto_k = 0.0 if is_equal else _pareto_k(log_weights)
    is_imprecise = bool(rounding > NOTABLE_SPREAD)
    elbo = float(log_weights.mean())
    return Weights(weights / weights.sum(), pareto_k, efficiency, elbo, is_imprecise, points)


def moments(sample: Sample, weights: np.ndarray) -> dict[str, Moments]:
    """Each site's moments under each row of `weights`, with one chunk in memory at a time."""
    origins: dict[str, np.ndarray] = {}  # a mean of many sds would cancel the variance's digits
    sums: dict[str, Any] = defaultdict(float)
    start = 0
    with np.errstate(all="ignore"):
        for chunk in sample:
            part = weights[:, start : start + len(chunk.log_densities[0])]
            start += part.shape[1]
            for name, site in (chunk.latents | chunk.derived).items():
                flat = site.value.reshape(len(site.value), -1).astype(float)
                offsets = flat - origins.setdefault(name, flat[0].copy())
                sums[name] += np.stack([part @ offsets, part @ offsets**2])
        return {
            name: Moments(origins[name] + first, np.sqrt(np.maximum(second - first**2, 0)))
            for name, (first, second) in sums.items()
        }


def resample(weights: np.ndarray, count: int, key: Array) -> np.ndarray:
    """Systematic resampling, which repeats a draw only where its weight demands it."""
    rng = generator(key, RESAMPLING)
    marks = (np.arange(count) + rng.random()) / count
    return rng.permutation(np.searchsorted(np.cumsum(weights)[:-1], marks))


def _pareto_k(log_weights: np.ndarray) -> float:
    # The public `psis_diagnostic` takes no weights: it runs the model itself, op by op.
    from numpyro.infer.importance import _psis_khat

    with warnings.catch_warnings(action="ignore"):
        return float(np.nan_to_num(_psis_khat(log_weights), nan=np.inf, posinf=np.inf))
