"""Which sites make a posterior improper."""

from contextlib import suppress

import jax
import numpy as np
import numpyro.distributions as dist

from numpyro_natgrad.core.cubature import MAX_FRAME_DIM
from numpyro_natgrad.posterior.chunks import MAX_CHUNK
from numpyro_natgrad.posterior.fitted import Fitted
from numpyro_natgrad.posterior.importance import moments
from numpyro_natgrad.posterior.response import NoResponse, response_precision
from numpyro_natgrad.posterior.sample import Sample
from numpyro_natgrad.posterior.sites import unwrapped
from numpyro_natgrad.startup.site_checks import Site, is_latent

# A site that runs away leaves the others further behind than this.
LEAD = 1e3


def name_runaways(fitted: Fitted) -> str:
    """A sentence on the sites with flat priors that spread the furthest; empty with none."""
    if not (flat := _flat_sites(fitted)):
        return ""
    weights = np.full((1, MAX_CHUNK), 1 / MAX_CHUNK)
    found = moments(Sample(fitted, jax.random.key(0), MAX_CHUNK, _widening(fitted)), weights)
    sds = {name: np.nan_to_num(found[name].sd, nan=np.inf).max(initial=0) for name in flat}
    names = [repr(name) for name, sd in sds.items() if sd >= max(sds.values()) / LEAD]
    return f"Of the sites with flat priors, the data constrain {' and '.join(names)} the least."


def _flat_sites(fitted: Fitted) -> list[str]:
    def is_flat(site: Site) -> bool:
        return is_latent(site) and isinstance(unwrapped(site["fn"]), dist.ImproperUniform)

    def find(fitted: Fitted) -> dict[str, None]:
        trace = fitted.draw(jax.random.key(0)).trace
        return {name: None for name, site in trace.items() if is_flat(site)}

    if "flat sites" not in fitted.cache:
        fitted.cache["flat sites"] = []
        with suppress(Exception):  # A model that cannot run at full size still gets its warning.
            fitted.cache["flat sites"] = list(jax.eval_shape(find, fitted))
    return fitted.cache["flat sites"]


def _widening(fitted: Fitted) -> np.ndarray | None:
    """A diagonal guide cannot spread along a ridge, so spread its draws as the curvature says."""
    q = fitted.gaussian_shape
    if q.is_one_dense or q.dim > MAX_FRAME_DIM:
        return None
    with suppress(NoResponse, np.linalg.LinAlgError):
        values, vectors = np.linalg.eigh(response_precision(fitted))
        root = vectors / np.sqrt(np.maximum(abs(values), np.finfo(float).eps))
        return np.linalg.qr(root.T, mode="r").T
    return None
