"""A model's latent sites in unconstrained coordinates, and the Gaussian priors among them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers, validation_enabled
from numpyro.distributions import transforms
from numpyro.primitives import Messenger

from numpyro_natgrad.geometry import linalg, small
from numpyro_natgrad.reading.pinning import Message, layers

AFFINE = transforms.AffineTransform, transforms.LowerCholeskyAffine


class Prior(NamedTuple):
    bijection: transforms.Transform  # from the unconstrained coordinates to the site's value
    # If the prior is Gaussian in those coordinates, its density there is exp(−½‖residual‖²).
    residual: Array | None


def bijection_of(fn: dist.Distribution) -> transforms.Transform:
    """The map from coordinates in which a transformed Gaussian is Gaussian."""
    if (parts := _gaussian_parts(fn)) is None:
        return transforms.biject_to(fn.support)
    return transforms.ComposeTransform(parts[2]) if parts[2] else transforms.IdentityTransform()


def _residual(fn: dist.Distribution, point: Array) -> Array | None:
    # `mask(False)` spells a flat prior. NumPyro has no public name for the mask.
    is_flat = any(getattr(layer, "_mask", True) is False for layer in layers(fn))
    if is_flat or (parts := _gaussian_parts(fn)) is None:
        return None
    base, affine, _ = parts
    for transform in reversed(affine):
        point = transform.inv(point)
    if type(base) is dist.Normal:
        return (point - base.loc) / base.scale
    return linalg.times(small.invert_lower(base.scale_tril), point - base.loc)


def _gaussian_parts(fn: dist.Distribution) -> tuple[Any, list, list] | None:
    """The Gaussian inside, the transforms that leave it Gaussian, and those that follow."""
    *wrappers, base = layers(fn)
    if type(base) not in (dist.Normal, dist.MultivariateNormal):
        return None
    chain = [t for layer in reversed(wrappers) for t in getattr(layer, "transforms", ())]
    count = next((i for i, t in enumerate(chain) if not isinstance(t, AFFINE)), len(chain))
    return base, chain[:count], chain[count:]


class AtPoints(Messenger):
    """Runs a model at unconstrained points, on the given plates' rows, and notes the priors."""

    def __init__(
        self, model: Callable[..., Any], points: Mapping[str, Array], rows: Mapping[str, Array]
    ) -> None:
        super().__init__(model)
        self.points, self.rows = points, rows
        self.priors: dict[str, Prior] = {}

    def process_message(self, msg: Message) -> None:
        name = msg.get("name", "")
        if msg["type"] == "plate" and name in self.rows:
            msg["args"], msg["value"] = (msg["args"][0], len(self.rows[name])), self.rows[name]
        elif msg["type"] == "control_flow":  # whose body sees no other kind of handler
            msg["kwargs"]["substitute_stack"].append(("substitute", self._value))
        elif msg["type"] == "sample" and name in self.points:
            fn, point = msg["fn"], self.points[name]
            self.priors[name] = Prior(bijection_of(fn), _residual(fn, point))
            msg["value"] = self.priors[name].bijection(point)

    def _value(self, site: Message) -> Array | None:
        is_placed = site["type"] == "sample" and site["name"] in self.points
        return bijection_of(site["fn"])(self.points[site["name"]]) if is_placed else None


class _AllRead(Exception):
    pass


class _UpToLastLatent(AtPoints):
    def process_message(self, msg: Message) -> None:
        super().process_message(msg)
        if len(self.priors) == len(self.points):
            raise _AllRead


@validation_enabled(False)  # the model itself reports a bad value, with its site
def read_priors(
    model: Callable[..., Any], points: Mapping[str, Array], rows: Mapping[str, Array]
) -> dict[str, Prior]:
    """The priors at these points. Of the model's sites, only its parameters show outside."""
    reader = _UpToLastLatent(model, points, rows)
    with suppress(_AllRead), handlers.block(expose_types=["param"]), handlers.seed(rng_seed=0):
        reader()
    return reader.priors


def residuals(priors: Mapping[str, Prior], points: Mapping[str, Array]) -> dict[str, Array]:
    """Each point's residual, which is zero for a prior that is not Gaussian."""
    found = {name: priors[name].residual for name in points}
    return {n: jnp.zeros_like(points[n]) if r is None else r for n, r in found.items()}
