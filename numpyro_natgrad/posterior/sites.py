"""What a trace's sites hold, and what their axes are called."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_natgrad.reading import pinning
from numpyro_natgrad.startup.site_checks import Site, Trace, is_latent, is_observation


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Variable:
    value: Any
    plates: tuple[str | None, ...] = field(default=(), metadata={"static": True})  # by axis


def sample_sites(trace: Trace) -> dict[str, Site]:
    return {name: site for name, site in trace.items() if site["type"] == "sample"}


def is_unknown(site: Site) -> bool:
    """Whether a site belongs in the posterior."""
    is_array = not isinstance(site["value"], (dict, list, tuple, type(None)))
    return is_latent(site) or (site["type"] == "deterministic" and is_array)


def is_data(site: Site) -> bool:
    """Whether a site is observed, and is no `factor`."""
    return is_observation(site) and not isinstance(unwrapped(site["fn"]), dist.Unit)


def is_enumerated(site: Site) -> bool:
    return site["infer"].get("enumerate") == "parallel"


def unwrapped(fn: dist.Distribution) -> dist.Distribution:
    return pinning.layers(fn)[-1]


def log_prob(site: Site) -> Array:
    return pinning.log_prob(site["fn"], site["value"], site["intermediates"])


def variables(
    trace: Trace, keep: Callable[[Site], bool], value: Callable[[Site], Any] = lambda s: s["value"]
) -> dict[str, Variable]:
    """The chosen sites in the model's order, which `jit` would not keep in a plain dict."""
    found = OrderedDict()
    for name, site in trace.items():
        if keep(site):
            array = jnp.asarray(value(site))
            found[name] = Variable(array, _plates(site, array.shape))
    return found


def _plates(site: Site, shape: tuple[int, ...]) -> tuple[str | None, ...]:
    # A deterministic site does not say where its batch ends: take the first end that fits.
    ends = range(len(shape), 0, -1)
    if site["type"] == "sample":
        batch_dims = max(len(site["fn"].shape()), jnp.ndim(site["value"])) - site["fn"].event_dim
        ends = range(min(batch_dims, len(shape)), 0, -1)[:1]
    for end in ends:
        frames = {end + frame.dim: frame for frame in site["cond_indep_stack"]}
        names = {i: f.name for i, f in frames.items() if i >= 0 and shape[i] == f.size}
        if len(names) == len(frames) or site["type"] == "sample":
            return tuple(map(names.get, range(len(shape))))
    return (None,) * len(shape)
