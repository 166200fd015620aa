"""Reach the Gaussian inside a site's wrappers, and put a given draw in its place."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from numpyro_natgrad.reading.groups import GROUPS

Message = dict[str, Any]

# Compared by exact type: a subclass, such as FoldedDistribution, may have another density.
WRAPPERS = (
    dist.ExpandedDistribution,
    dist.Independent,
    dist.LogNormal,
    dist.MaskedDistribution,
    dist.TransformedDistribution,
)


def layers(fn: dist.Distribution) -> list[dist.Distribution]:
    """The wrappers from the outside in, then the distribution that they wrap."""
    return [fn, *layers(fn.base_dist)] if type(fn) in WRAPPERS else [fn]


class Pinned(dist.Distribution):
    """Always draws `value`. Unlike Delta it has no analytic KL, and the Gaussian's support."""

    pytree_data_fields = ("value", "log_density")
    has_rsample = True

    def __init__(self, value: Array, log_density: Array) -> None:
        self.value, self.log_density = value, log_density
        super().__init__(log_density.shape, value.shape[log_density.ndim :], validate_args=False)

    @property
    def support(self) -> dist.constraints.Constraint:
        return dist.constraints.real_vector if self.event_shape else dist.constraints.real

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.broadcast_to(self.value, self.shape(sample_shape))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        batch_shape = jnp.shape(value)[: jnp.ndim(value) - self.event_dim]
        shape = jnp.broadcast_shapes(batch_shape, self.batch_shape)
        return jnp.broadcast_to(self.log_density, shape)


def pinned(
    fn: dist.Distribution, draw: Array, log_density: Array | None = None
) -> dist.Distribution:
    """`fn` with its wrappers kept and its Gaussian pinned, by default at log density 0."""
    if type(fn) not in WRAPPERS:
        if log_density is None:
            log_density = jnp.zeros(fn.batch_shape)
        return Pinned(jnp.reshape(draw, fn.shape()), log_density)
    base = pinned(fn.base_dist, draw, log_density)
    if type(fn) is dist.LogNormal:  # holds a second copy of loc and scale
        return dist.TransformedDistribution(base, fn.transforms)
    wrapper = copy.copy(fn)
    wrapper.base_dist = base
    return wrapper


class Pin(Messenger):
    """A handler that pins the sites named in `draws`."""

    def __init__(self, guide: Callable, draws: Mapping[str, Array]) -> None:
        super().__init__(guide)
        self.draws = draws

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "sample" and msg["name"] in self.draws:
            fn, draw, log_density = msg["fn"], self.draws[msg["name"]], None
            if GROUPS in msg["infer"]:  # They depend on other draws, so theirs is the noise.
                groups = layers(fn)[-1]
                draw, log_density = groups.at(draw.reshape(groups.shape())), -groups.log_det
            msg["fn"] = pinned(fn, draw, log_density)
            # TraceEnum_ELBO has no fallback when it is asked for an analytic KL.
            msg["infer"] = {key: value for key, value in msg["infer"].items() if key != "kl"}


def is_weighted(site: Message) -> bool:
    masked = any(type(layer) is dist.MaskedDistribution for layer in layers(site["fn"]))
    return masked or site["scale"] is not None


def row_weights(site: Message) -> Array:
    """Scale × mask for each row: the slope of the site's log density in that row's own.

    Differentiating leaves it to NumPyro how nested masks, events and scales combine.
    """
    gaussian = layers(site["fn"])[-1]
    scale = 1.0 if site["scale"] is None else site["scale"]

    def site_log_density(row_log_density: Array) -> Array:
        fn = pinned(site["fn"], jnp.zeros(gaussian.shape()), row_log_density)
        return jnp.sum(scale * log_prob(fn, *fn.sample_with_intermediates(None)))

    return jax.grad(site_log_density)(jnp.zeros(gaussian.batch_shape)).ravel()


def log_prob(fn: dist.Distribution, value: Array, intermediates: list) -> Array:
    # Some transforms have no inverse, and most distributions take no intermediates.
    return fn.log_prob(value, intermediates) if intermediates else fn.log_prob(value)
