"""Replace a model's observations by draws, so that the data need not be taken out of the call."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from jax import Array
from numpyro.primitives import Messenger

from numpyro_natgrad.posterior.sites import is_data
from numpyro_natgrad.startup.site_checks import Site


class Simulate(Messenger):
    def __init__(self, fn: Callable[..., Any], key: Array) -> None:
        super().__init__(fn)
        self.key = key

    def process_message(self, site: Site) -> None:
        if site["type"] == "control_flow":
            # No handler sees inside `scan` until it has ended, by when the observations would
            # have steered the later steps. Only substitutions are passed in.
            site["kwargs"]["substitute_stack"].append(("substitute", _simulate_step))
        elif is_data(site) and not is_simulated(site):
            key = jax.random.fold_in(self.key, zlib.crc32(site["name"].encode()) >> 1)
            with suppress(NotImplementedError):  # A likelihood may have a density and no sampler.
                site["value"], site["is_simulated"] = _replicate(site, key), True


def is_simulated(site: Site) -> bool:
    return site.get("is_simulated", False)


def _simulate_step(site: Site) -> None:
    if not is_data(site) or is_simulated(site):
        return
    with suppress(NotImplementedError):
        value, dtype = _replicate(site, numpyro.prng_key()), jnp.result_type(site["value"])
        # A loop's carry must keep its type, and integers cannot hold a continuous draw.
        if jnp.issubdtype(dtype, jnp.floating) or not jnp.issubdtype(value.dtype, jnp.floating):
            site["value"], site["is_simulated"] = value.astype(dtype), True


def _replicate(site: Site, key: Array) -> Array:
    fn, shape = site["fn"], jnp.shape(site["value"])
    batch_shape = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
    return fn.expand(batch_shape).sample(key)
