"""The site that draws a guide's groups given its globals, and the parameters behind it."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from numpyro_natgrad.geometry import Sites, linalg, small

# The entry of that site's `infer` that holds its `Groups`.
GROUPS = "natgrad_groups"
# In units of rounding.
ROUNDING_MARGIN = 4


@dataclass(frozen=True)
class Groups:
    globals: str  # the dense site that they depend on
    parameters: tuple[str, str, str]  # the sites' mean, precision and tilt
    plate: str | None  # if it subsamples


class Conditional(dist.Distribution):
    """Gaussians loc + root ε, from the Cholesky factors of their precisions."""

    pytree_data_fields = ("loc", "precision_root", "prior_precision")
    support = dist.constraints.real_vector
    has_rsample = True

    def __init__(self, loc: Array, precision_root: Array, prior_precision: Array) -> None:
        self.loc, self.precision_root = loc, precision_root
        self.prior_precision = prior_precision  # the diagonal of the prior's share
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def root(self) -> Array:
        return small.invert_lower(self.precision_root).mT

    @property
    def log_det(self) -> Array:
        """Of `root`."""
        return -jnp.log(jnp.diagonal(self.precision_root, axis1=-2, axis2=-1)).sum(-1)

    def at(self, noise: Array) -> Array:
        return self.loc + linalg.times(self.root, noise)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self.at(jax.random.normal(key, self.shape(sample_shape)))

    def log_prob(self, value: Array) -> Array:
        noise = linalg.times(self.precision_root.mT, value - self.loc)
        return -(noise**2 + math.log(2 * math.pi)).sum(-1) / 2 - self.log_det


@dataclass(frozen=True)
class SitesForm:
    def read(self, loc: Array, precision: Array, tilt: Array) -> Sites:
        """Centred on N(0, I), which is the distribution of the draw ε that such a site is given."""
        identity = jnp.broadcast_to(linalg.identity_like(precision), precision.shape)
        return Sites(loc, identity, precision, tilt).centred(jnp.zeros_like(loc), identity)

    def write(self, block: Sites) -> tuple[Array, ...]:
        # A group with no data has a site of no precision, but the parameter must be definite.
        precision, limits = linalg.symmetrise(block.precision), jnp.finfo(block.mean.dtype)
        diagonal = jnp.abs(jnp.diagonal(precision, axis1=-2, axis2=-1))
        margin = ROUNDING_MARGIN * block.width * limits.eps * (diagonal + block.sd() ** -2)
        return block.mean, precision + margin[..., None] * jnp.eye(block.width), block.tilt
