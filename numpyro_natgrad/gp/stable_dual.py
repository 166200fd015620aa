"""GPJax's dual family, for sites too sharp for its own formulas."""

import dataclasses
from typing import Any

from gpjax.conditioning import SparsePosterior
from gpjax.parameters import val
from gpjax.variational_families import DualVariationalGaussian
from jax import Array

from numpyro_natgrad.geometry import Dense
from numpyro_natgrad.gp.holding import from_sites
from numpyro_natgrad.gp.moments import row_moments
from numpyro_natgrad.gp.projection import Inducing, Projection, prior_divergence


class StableDualVariationalGaussian(DualVariationalGaussian):
    """The same parameters and meaning, computed over the whitened inducing values.

    GPJax solves with K + KΛK, whose condition number is the square of what the problem needs.
    """

    @classmethod
    def of(cls, model: DualVariationalGaussian) -> "StableDualVariationalGaussian":
        # The constructor would wrap the parameters again, and so unfreeze them.
        stable = object.__new__(cls)
        for field in dataclasses.fields(model):
            object.__setattr__(stable, field.name, getattr(model, field.name))
        return stable

    def moments(self) -> tuple[Array, Array]:
        q, prior = self._whitened()
        root = prior.root @ q.root[0]
        return prior.mean[:, None] + prior.root @ q.mean.T, root @ root.T

    def marginals(self, inputs: Array) -> tuple[Array, Array]:
        q, prior = self._whitened()
        moments = row_moments(self.model.prior, val(self.inducing_inputs), inputs)
        mean, variance = Projection.of(prior, moments).marginals(q)
        return mean[0], variance[0]

    def prior_kl(self) -> Array:
        return prior_divergence(self._whitened()[0])

    def condition(self, train_data: Any) -> SparsePosterior:
        q = self._whitened()[0]
        return SparsePosterior(self, q.mean.T, q.root[0], whitened=True)

    def _whitened(self) -> tuple[Dense, Inducing]:
        prior = Inducing.of(self.model.prior, val(self.inducing_inputs))
        return from_sites(val(self.dual_vector)[:, 0], val(self.dual_matrix), prior), prior
