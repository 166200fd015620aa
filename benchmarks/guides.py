"""The guides under test, and the Gaussian that a fitted one stands for."""

from typing import NamedTuple

import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer import autoguide

GUIDES = {
    "dense": autoguide.AutoMultivariateNormal,
    "diagonal": autoguide.AutoNormal,
    "lowrank": autoguide.AutoLowRankMultivariateNormal,
}


class Gaussian(NamedTuple):
    """A Gaussian over a model's unconstrained sites, flattened in order of name.

    The covariance is `root @ root.T`, or `diag(root**2)` if `root` is a vector.
    """

    mean: np.ndarray
    root: np.ndarray

    def is_finite(self):
        return bool(np.isfinite(self.mean).all() and np.isfinite(self.root).all())

    def cholesky(self):
        """Return the covariance's Cholesky factor, without squaring the condition number."""
        if self.root.ndim == 1:
            return np.diag(self.root)
        lower = np.linalg.qr(self.root.T, mode="r").T
        return lower * np.copysign(1.0, np.diag(lower))


def read_gaussian(guide, params):
    """Return, in float64, the Gaussian that one of `GUIDES` has at `params`."""
    params = {name: np.asarray(value, float) for name, value in params.items()}
    if isinstance(guide, autoguide.AutoNormal):
        sites = sorted(guide._init_locs)
        return Gaussian(
            np.concatenate([params[f"{site}_auto_loc"].ravel() for site in sites]),
            np.concatenate([params[f"{site}_auto_scale"].ravel() for site in sites]),
        )
    if isinstance(guide, autoguide.AutoLowRankMultivariateNormal):
        unscaled = np.hstack([params["auto_cov_factor"], np.eye(guide.latent_dim)])
        root = params["auto_scale"][:, None] * unscaled
    else:
        root = params["auto_scale_tril"]
    positions = guide._unpack_latent(np.arange(guide.latent_dim, dtype=float))
    order = np.asarray(ravel_pytree(positions)[0], int)
    return Gaussian(params["auto_loc"][order], root[order])
