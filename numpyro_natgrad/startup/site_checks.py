"""Faults that show in names and shapes, and so cost nothing once a program is compiled."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpyro.distributions as dist
from numpyro import validation_enabled
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

Site = dict[str, Any]
Trace = Mapping[str, Site]

# A dense step holds about 25 matrices of this size, which is 5 GB in float64.
MAX_DENSE_DIM = 5000
_COVARIANCES = (
    constraints.lower_cholesky,
    constraints.positive_definite,
    constraints.scaled_unit_lower_cholesky,
    constraints.softplus_lower_cholesky,
)


class StartError(ValueError):
    """A fault in the model, the guide or the data that keeps a fit from starting."""


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_observation(site: Site) -> bool:
    return site["type"] == "sample" and site["is_observed"]


def peeled(fn: Any) -> list[Any]:
    """`fn`, and each distribution under its plates, `to_event` and masks."""
    wrappers = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution
    return [fn, *peeled(fn.base_dist)] if isinstance(fn, wrappers) else [fn]


def check_latent(site: Site, guide_trace: Trace, loss: Any) -> None:
    """Refuse a latent site of the model that the guide and the loss leave unfitted."""
    name = site["name"]
    if site["fn"].support.is_discrete:
        if not loss.can_infer_discrete:
            raise discrete_latent_error(name, type(loss).__name__)
        if site["infer"].get("enumerate") == "parallel":
            return
    if name not in guide_trace and math.prod(site["fn"].shape()) > 0:
        raise StartError(
            f"The model's latent site '{name}' is missing from the guide. Sample it in the guide, "
            "or, if it is meant to be observed, pass its data."
        )


def discrete_latent_error(name: str, who: str) -> StartError:
    return StartError(
        f"Site '{name}' is a discrete latent variable, which {who} cannot fit. If it is meant to "
        "be observed, pass its data. Otherwise mark it with infer={'enumerate': 'parallel'}, use "
        "TraceEnum_ELBO, and hide it from an autoguide with "
        f"handlers.block(handlers.seed(model, 0), hide=['{name}'])."
    )


def check_observation_shapes(model_trace: Trace) -> None:
    for name, site in model_trace.items():
        if is_observation(site) and (shape := _clashing_shape(site)) is not None:
            raise StartError(
                f"Site '{name}' observes a value of shape {np.shape(site['value'])}, but its "
                f"distribution has shape {shape}, so their rows do not pair up. Reshape one of "
                "them, or, if every pair is meant, declare each dimension with numpyro.plate."
            )


def _clashing_shape(site: Site) -> tuple[int, ...] | None:
    """The distribution's shape, if broadcasting would score every row against every other."""
    fn, observed = site["fn"], np.shape(site["value"])
    try:
        joint = np.broadcast_shapes(observed, fn.shape())
    except ValueError:
        return tuple(fn.shape())
    declared = {frame.dim for frame in site["cond_indep_stack"]}
    batch_shape = joint[: len(joint) - fn.event_dim]
    if all(size == 1 or dim in declared for dim, size in enumerate(batch_shape, -len(batch_shape))):
        return None
    # A plate expands a mean of shape (N, 1) to (N, N), which hides the clash.
    unexpanded = fn
    while isinstance(unexpanded, (dist.ExpandedDistribution, dist.MaskedDistribution)):
        unexpanded = unexpanded.base_dist
    for shape in (tuple(fn.shape()), tuple(unexpanded.shape())):
        larger = max(math.prod(observed), math.prod(shape))
        if math.prod(np.broadcast_shapes(observed, shape)) > larger:
            return shape
    return None


def check_shared_rows(model_trace: Trace, guide_trace: Trace) -> None:
    """Refuse a local latent whose minibatch the model and the guide draw separately."""
    for name, site in model_trace.items():
        if is_latent(site) and name in guide_trace:
            in_model = _subsampled_plates(site, model_trace)
            in_guide = _subsampled_plates(guide_trace[name], guide_trace)
            if in_model and in_guide and in_model != in_guide:
                raise StartError(
                    f"Site '{name}' is subsampled by plate {in_model} in the model but by "
                    f"{in_guide} in the guide, so the two would draw different rows. Give the "
                    "plates the same name."
                )


def _subsampled_plates(site: Site, trace: Trace) -> list[str]:
    return sorted(
        frame.name
        for frame in site["cond_indep_stack"]
        if frame.name in trace and frame.size < trace[frame.name]["args"][0]
    )


@contextmanager
def clear_error_for_no_rows() -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        if "size of plate" not in str(error):
            raise
        raise StartError("A plate has size 0: the data have no rows.") from error


def unvalidated(guide: Callable[..., Any]) -> Callable[..., Any]:
    """`guide`, with NumPyro's checks of its distributions' arguments left out.

    They cannot see traced values, yet compile some twenty operations one by one to try.
    """
    return validation_enabled(False)(lambda *args, **kwargs: guide(*args, **kwargs))


class RefuseHugeMatrices(Messenger):
    """Stops at the parameter, before the distribution that takes it can fill the memory."""

    def process_message(self, site: Site) -> None:
        is_matrix = site["type"] == "param" and site["kwargs"].get("constraint") in _COVARIANCES
        shape = np.shape(site["args"][0]) if is_matrix and site["args"] else ()
        if math.prod(shape) > MAX_DENSE_DIM**2:
            raise StartError(
                f"Parameter '{site['name']}' is a dense covariance of shape {shape}, and the limit "
                f"is {MAX_DENSE_DIM:,} × {MAX_DENSE_DIM:,} entries. Use AutoNormal or "
                "AutoLowRankMultivariateNormal, whose memory is linear in the dimension."
            )


class FindMaskedLatents(Messenger):
    """Notes whether a latent site is masked, as with padded data or `obs_mask`."""

    found = False

    def postprocess_message(self, site: Site) -> None:
        if is_latent(site):
            self.found |= any(isinstance(fn, dist.MaskedDistribution) for fn in peeled(site["fn"]))
