"""Decide from the dataflow alone whether a site has parameters of its own, one for each field."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from numpyro_natgrad.reading.binding import Parameter
from numpyro_natgrad.reading.survey import Sighting, Source, Survey

DEPENDENCES = {
    Source.DRAW: "depends on another draw",
    Source.DATA: "depends on the data (it is amortised)",
    Source.STATE: "depends on mutable state",
}

# For each field, the sets that a natural step is sure to stay in.
SAFE_DOMAINS = {
    "loc": {"real"},
    "scale": {"real", "positive"},
    "cov_factor": {"real"},
    "scale_tril": {"cholesky"},
    "covariance_matrix": {"positive_definite"},
    "precision_matrix": {"positive_definite"},
}


class Unbindable(Exception):
    """Its message completes the sentence "site 'z' ..."."""


def own_parameters(
    site: Sighting, survey: Survey, params: Mapping[str, Any]
) -> dict[str, Parameter]:
    """The parameter behind each field of the site. Raises Unbindable if there is none."""
    if site.obstacle:
        raise Unbindable(site.obstacle)
    if site.weight and site.weight - {Source.DATA, Source.STATE}:
        raise Unbindable("has a mask or weight that depends on a parameter or a draw")
    if site.rest & params.keys():
        raise Unbindable("has a transform with parameters (it is a flow)")
    for source, dependence in DEPENDENCES.items():
        if any(source in output.sources for output in site.fields.values()):
            raise Unbindable(dependence)

    owned: dict[str, Parameter] = {}
    for field, output in site.fields.items():
        names = output.sources
        if field == "cov_factor":  # may be given in units of the scale
            names = names - {owned["scale"].name}
        if not names:
            raise Unbindable(f"has a fixed {field}")
        if len(names) > 1:
            raise Unbindable(f"builds its {field} from several parameters")
        (name,) = names
        value = params[name]
        is_array = jax.tree_util.all_leaves([value])
        if not is_array or not jnp.issubdtype(value.dtype, jnp.floating):
            raise Unbindable(f"takes its {field} from {name!r}, which is not one array of floats")
        if any(name == parameter.name for parameter in owned.values()):
            raise Unbindable(f"is tied: {name!r} sets both its {field} and another field")
        for other in survey.sites:
            if other is not site and name in other.sources:
                raise Unbindable(f"is tied: it shares {name!r} with site {other.name!r}")
        if survey.domains.get(name) not in SAFE_DOMAINS[field]:
            raise Unbindable(
                f"has a constraint on {name!r} that does not suit a natural step on its {field}"
            )
        size, needed = math.prod(value.shape), math.prod(site.layout + site.row_shapes[field])
        if size < needed:
            raise Unbindable(f"is tied: {name!r} has {size} of the {needed} entries of its {field}")
        if size > needed:
            raise Unbindable(f"uses only part of {name!r} for its {field}")
        owned[field] = Parameter(name, value.shape, value.dtype, site.row_shapes[field])
    return owned
