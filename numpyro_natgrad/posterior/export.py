"""Draws of a fit in the installed ArviZ's own container."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_natgrad.posterior.chunks import chunks, gather
from numpyro_natgrad.posterior.fitted import Fitted
from numpyro_natgrad.posterior.groups import SIMULATION_KEYS, DrawGroups, Groups
from numpyro_natgrad.posterior.importance import MAX_PARETO_K, NUM_DRAWS, resample, weigh
from numpyro_natgrad.posterior.keys import DRAWS, SIMULATIONS, key_data
from numpyro_natgrad.posterior.response import response_root
from numpyro_natgrad.posterior.sample import Sample
from numpyro_natgrad.posterior.sites import Variable
from numpyro_natgrad.startup import Inputs

CORRECTIONS = (None, "importance", "linear_response")
# Resampling from this many times the draws repeats few of them.
PROPOSALS_PER_DRAW = 4


def to_arviz(
    fitted: Fitted,
    key: Array,
    count: int,
    coords: Mapping[str, Any],
    dims: Mapping[str, Sequence[str]],
    prior: bool,
    predictions: Mapping[str, Any] | None,
    correction: str | None,
) -> Any:
    if correction not in CORRECTIONS:
        raise ValueError(f"correction must be one of {CORRECTIONS}; got {correction!r}.")
    if count < 1:
        raise ValueError("num_samples must be a positive integer.")
    try:
        import arviz
        import xarray
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ, which the extra 'arviz' installs.") from error

    is_resampled = correction == "importance"
    draws = _resampled(fitted, key, count) if is_resampled else key_data(key, DRAWS, count)
    root = response_root(fitted) if correction == "linear_response" else None
    # A draw that is resampled twice gets new noise each time.
    rows = np.hstack([draws[:, None], key_data(key, SIMULATIONS, count, SIMULATION_KEYS)])

    def draw(new: Inputs | None) -> Groups:
        return _join(chunks(DrawGroups(bool(prior)), rows, fitted, root, new), count)

    if predictions is None:
        groups = draw(None)
    else:
        # As in a fit, data are traced unless the model needs the caller's own objects.
        forms = Inputs.of((), predictions), Inputs.constant((), predictions)
        first, second = forms[::-1] if forms[0].converted else forms
        try:
            groups = draw(first)
        except Exception:  # If the form is not at fault, the other one meets it too.
            groups = draw(second)
    _warn_of_points(groups["posterior"], count)

    dims = {_label(name): axes for name, axes in dims.items()}
    coords = {_label(dim): labels for dim, labels in coords.items()}
    if unknown := sorted(set(dims) - {_label(name) for group in groups.values() for name in group}):
        raise ValueError(f"dims has names that match no site: {unknown}.")
    datasets = {name: _dataset(name, group, dims) for name, group in groups.items() if group}
    datasets = _labelled(datasets, coords)
    if "log_likelihood" in datasets:
        datasets["log_likelihood"] = _without_masked_rows(datasets["log_likelihood"])
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(**datasets)
    return xarray.DataTree.from_dict(datasets)


def _resampled(fitted: Fitted, key: Array, count: int) -> np.ndarray:
    proposals = Sample(fitted, key, max(NUM_DRAWS, PROPOSALS_PER_DRAW * count))
    weights = weigh(proposals)
    if not weights.is_reliable:
        raise ValueError(
            f"Pareto k is {weights.pareto_k:.2f}, and importance resampling needs it under "
            f"{MAX_PARETO_K}. svi.diagnose says what to try instead."
        )
    return proposals.keys[resample(weights.normalised, count, key)]


def _join(parts: Iterator[Groups], count: int) -> Groups:
    """All the draws of each group, but one copy of the observations."""
    observed: Groups = {}

    def without_observed(part: Groups) -> Groups:
        data = part.pop("observed_data")
        observed.setdefault("observed_data", jax.tree.map(lambda x: np.array(x[0]), data))
        return part

    return jax.tree.map(lambda x: x[None], gather(map(without_observed, parts), count)) | observed


def _warn_of_points(posterior: Mapping[str, Variable], count: int) -> None:
    values = [site.value[0] for site in posterior.values()]
    if count > 1 and values and all((value == value[0]).all() for value in values):
        warnings.warn("The guide is a point estimate, so all draws are the same.", stacklevel=4)


def _label(name: str) -> str:
    """`handlers.scope` joins names with a slash, which a `DataTree` and netCDF both refuse."""
    return name.replace("/", ".")


def _dataset(group: str, sites: Mapping[str, Variable], dims: Mapping[str, Sequence[str]]) -> Any:
    import xarray

    leading = [] if group == "observed_data" else ["chain", "draw"]
    arrays = {}
    for name, site in zip(map(_label, sites), sites.values(), strict=True):
        if name in arrays:
            raise ValueError(f"Two sites are called '{name}' once '/' is written as '.'.")
        given = dims.get(name, ())
        given = [given] if isinstance(given, str) else list(given)
        if len(given) > len(site.plates) and group != "log_likelihood":  # which has no event axes
            raise ValueError(
                f"dims['{name}'] is {given}, but the site has {len(site.plates)} axes."
            )
        axes = [*given, *site.plates[len(given) :]][: len(site.plates)]
        axes = [_label(axis or f"{name}_dim_{i}") for i, axis in enumerate(axes)]
        arrays[name] = leading + axes, site.value
    attrs = {"inference_library": "numpyro_natgrad", "sample_dims": leading}
    return xarray.Dataset(arrays, attrs=attrs if leading else None)


def _without_masked_rows(log_likelihood: Any) -> Any:
    """A masked row is no observation, and ArviZ's `loo` raises on its log likelihood of 0."""
    counts = [site.any(["chain", "draw"]) for site in log_likelihood.values()]
    for dim in set(log_likelihood.dims) - {"chain", "draw"}:
        rows = [site.any(set(site.dims) - {dim}) for site in counts if dim in site.dims]
        if not (is_kept := np.any(rows, axis=0)).all():
            log_likelihood = log_likelihood.isel({dim: is_kept})
    return log_likelihood


def _labelled(datasets: Mapping[str, Any], coords: Mapping[str, Any]) -> dict[str, Any]:
    observed = datasets.get("observed_data", {})
    row_dims = {dim for name in observed for dim in observed[name].dims[:1]}
    labelled = {}
    for group, dataset in datasets.items():
        labels = {dim: np.arange(size) for dim, size in dataset.sizes.items()}
        for dim in labels.keys() & coords.keys():
            # The labels of the old rows say nothing of new ones, even if they are as many.
            is_new = dim in row_dims or len(coords[dim]) != len(labels[dim])
            if not (group == "predictions" and is_new):
                labels[dim] = np.asarray(coords[dim])
        labelled[group] = dataset.assign_coords(labels)
    return labelled
