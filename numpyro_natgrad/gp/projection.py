"""A sparse GP's marginals, and the natural gradient of a loss that sees q only through them.

The inducing values are u = μ(Z) + Lv with LLᵀ = K(Z, Z), so v has the prior N(0, I). Then f(x_i)
is μ(x_i) + a_iᵀv plus independent noise, where a_i = L⁻¹K(Z, x_i). q is a `Dense` block over v,
with a row for each latent function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.geometry import Dense, linalg
from numpyro_natgrad.gp import triangular
from numpyro_natgrad.gp.moments import RowMoments, inducing_moments

# Beyond so many inducing points, a product with L⁻¹ is quicker than a triangular solve.
MAX_SOLVED = 64


class Inducing(NamedTuple):
    """The prior N(mean, root rootᵀ) of the inducing values."""

    mean: Array
    root: Array  # L
    unwhiten: Array | None = None  # L⁻ᵀ, where a gradient by the hyperparameters needs it

    @classmethod
    def of(cls, prior: Any, inducing_inputs: Array) -> "Inducing":
        mean, gram = inducing_moments(prior, inducing_inputs)
        return cls(mean, linalg.cholesky(gram))

    def inverted(self) -> "Inducing":
        return self._replace(unwhiten=triangular.inverse_transpose(self.root))

    def whiten(self, right: Array) -> Array:
        """L⁻¹right. A product with the inverse loses a digit or two, which float64 can spare."""
        is_quicker = min(right.shape) > MAX_SOLVED
        if self.unwhiten is None or not is_quicker or right.dtype != jnp.dtype("float64"):
            return triangular.solve(self.root, right)
        return triangular.transpose_times(self.unwhiten, right, is_lower=False)


class Projection(NamedTuple):
    """f(X) given v, row by row: N(offset + designᵀv, residual)."""

    offset: Array  # (n,)
    design: Array  # (m, n)
    residual: Array  # (n,)
    explained: Array  # (n,), the prior variance of designᵀv

    @classmethod
    def of(cls, inducing: Inducing, rows: RowMoments) -> "Projection":
        design = inducing.whiten(rows.cross)
        explained = (design**2).sum(0)
        # Rounding can take the difference below zero where a row lies on an inducing input.
        return cls(rows.mean, design, jnp.maximum(rows.variance - explained, 0), explained)

    def local(self, q: Dense) -> Array:
        """The design in q's own coordinates, of shape (latents, m, n)."""
        return triangular.transpose_times(q.root, self.design, is_lower=True)

    def marginals(self, q: Dense) -> tuple[Array, Array]:
        """The mean and variance of f(X) under q, each of shape (latents, n)."""
        return self.offset + q.mean @ self.design, self.residual + (self.local(q) ** 2).sum(-2)

    def variance_from(self, cross: Array, spread: Array) -> Array:
        """The same variance from K(Z, X) and L⁻ᵀ(S − I) design, half its gradient by K(Z, X)."""
        return self.residual + jnp.maximum((cross * spread).sum(-2) + self.explained, 0)

    def natural_gradient(self, q: Dense, slopes: Array, curvatures: Array) -> tuple[Array, Array]:
        """The rows' share of g and H, from their expected slopes and curvatures in f."""
        local = self.local(q)
        return (local @ slopes[..., None])[..., 0], triangular.weighted_gram(local, curvatures)


def expected_derivatives(
    expected_loss: Callable[[Array, Array], Array], mean: Array, variance: Array
) -> tuple[Array, Array, Array]:
    """A sum of expectations over rows, and each row's expected slope and curvature in f.

    They are ∂/∂mean and 2 ∂/∂variance, which makes them exact for the quadrature in use.
    """
    loss, (slopes, halves) = jax.value_and_grad(expected_loss, (0, 1))(mean, variance)
    return loss, slopes, 2 * halves


def prior_divergence(q: Dense) -> Array:
    """KL(q ‖ N(0, I))."""
    return ((q.mean**2).sum() + (q.root**2).sum() - q.mean.size) / 2 - q.log_det().sum()


def prior_natural_gradient(q: Dense) -> tuple[Array, Array]:
    """The prior's share of g and H."""
    return q.pull(q.mean), q.root.mT @ q.root
