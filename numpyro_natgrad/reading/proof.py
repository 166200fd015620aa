"""Prove how parameters spell a Gaussian: set them to trial values and read the site back."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from numpyro_natgrad.reading.binding import Parameter, row_index
from numpyro_natgrad.reading.forms import CURVES, DenseForm, DiagonalForm, Form, Link, LowRankForm
from numpyro_natgrad.reading.screening import Unbindable
from numpyro_natgrad.reading.survey import Sighting, Survey

# The size of a parameter in each trial. The extremes expose clipping, within float32's range.
# The first trial takes a scale to its floor.
FREE_TRIALS = (1.0, 1.0, -1.0, 1e8, -1e8)
SCALE_TRIALS = {"real": (-1e4, 1.0, -1.0, 30.0, -30.0), "positive": (0.0, 1.0, 1e-2, 1e8, 1e-8)}
TOLERANCE = 1e-4  # relative; float32 loses a few digits in exp(30)
LARGEST_FLOOR = 2e-3  # anything more is a bound on the scale, not a guard against zero

# For each field: (the parameter's rows in the batch, what the site made of them), by trial.
Evidence = dict[str, tuple[Sequence[np.ndarray], Sequence[np.ndarray]]]


def gather_evidence(
    survey: Survey, candidates: Mapping[str, Mapping[str, Parameter]]
) -> dict[str, Evidence]:
    """Run the trials, in one compiled call for all sites whose fields are not just parameters."""
    sites = [site for site in survey.sites if site.name in candidates and not _is_verbatim(site)]
    if not sites:
        return {}
    rng = np.random.default_rng(0)
    trials: list[dict[str, np.ndarray]] = [{} for _ in FREE_TRIALS]
    for site in sites:
        for field, p in candidates[site.name].items():
            sizes = SCALE_TRIALS[survey.domains[p.name]] if field == "scale" else FREE_TRIALS
            pattern = rng.uniform(0.5, 1.0, p.shape)
            for trial, size in zip(trials, sizes, strict=True):
                trial[p.name] = np.asarray(size * pattern, p.dtype)
    results = survey.dataflow.evaluate({site.name: site.fields for site in sites}, trials)

    evidence: dict[str, Evidence] = {site.name: {} for site in sites}
    for site in sites:
        index = row_index(site.layout, site.plates, survey.indices) if site.plates else slice(None)
        for field, p in candidates[site.name].items():
            given = [t[p.name].reshape(math.prod(site.layout), *p.row_shape)[index] for t in trials]
            evidence[site.name][field] = given, [result[site.name][field] for result in results]
    return evidence


def prove_form(
    site: Sighting, owned: Mapping[str, Parameter], survey: Survey, evidence: Evidence | None
) -> Form:
    """The form that explains the evidence, of which verbatim fields need none."""
    if evidence:
        for field in evidence.keys() - {"scale", "cov_factor"}:
            if not _agree(*evidence[field]):
                raise Unbindable(f"has a {field} that is not simply {owned[field].name!r}")
    if "scale" not in owned:
        return DenseForm(list(owned)[1])
    if not evidence:
        return DiagonalForm(Link())

    link = _find_link(*evidence["scale"], survey.domains[owned["scale"].name])
    if link is None:
        raise Unbindable(
            f"has a scale that is not {owned['scale'].name!r}, its square root, "
            "or exp or softplus of it with no constraint"
        )
    if "cov_factor" not in owned:
        return DiagonalForm(link)

    factors, seen = evidence["cov_factor"]
    relative = owned["scale"].name in site.fields["cov_factor"].sources
    if relative:
        scales = evidence["scale"][1]
        factors = [f * s.reshape(*f.shape[:-1], 1) for f, s in zip(factors, scales, strict=True)]
    if not _agree(factors, seen):
        raise Unbindable(f"has a cov_factor that is not simply {owned['cov_factor'].name!r}")
    return LowRankForm(link, relative)


def _is_verbatim(site: Sighting) -> bool:
    return not site.plates and all(output.verbatim for output in site.fields.values())


def _find_link(
    parameters: Sequence[np.ndarray], scales: Sequence[np.ndarray], domain: str
) -> Link | None:
    least = float(scales[0].flat[0])
    floor = least if 0 < least < LARGEST_FLOOR else 0.0
    # Under a positive constraint, exp and softplus could not reach small scales.
    for curve in CURVES if domain == "real" else ["identity"]:
        for link in (Link(curve, False, floor), Link(curve, True, floor**2)):
            with np.errstate(all="ignore"):
                if _agree([link.scale(value, np) for value in parameters], scales):
                    return link
    return None


def _agree(expected: Sequence[np.ndarray], seen: Sequence[np.ndarray]) -> bool:
    return all(
        a.size == b.size and np.allclose(a.ravel(), b.ravel(), TOLERANCE, atol=0, equal_nan=True)
        for a, b in zip(expected, seen, strict=True)
    )
