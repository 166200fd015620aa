"""A sparse GP's marginals, and the natural gradient of a loss that sees q only through them.

The inducing values are u = μ(Z) + Lv with LLᵀ = K(Z, Z), so v has the prior N(0, I). Then f(x_i)
is μ(x_i) + a_iᵀv plus independent noise, where a_i = L⁻¹K(Z, x_i). q is a `Dense` block over v,
with a row for each latent function.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax
from jax import Array, lax

from numpyro_natgrad.geometry import Dense, linalg

# The most entries of K(Z, X) that are held at once.
CHUNK_ENTRIES = 2**21
# And of the differences z − x.
STRIP_ELEMENTS = 2**17


class Inducing(NamedTuple):
    """The prior N(mean, root rootᵀ) of the inducing values."""

    mean: Array
    root: Array

    @classmethod
    def of(cls, prior: Any, inducing_inputs: Array) -> "Inducing":
        mean, gram = inducing_moments(prior, inducing_inputs)
        return cls(mean, linalg.cholesky(gram))

    def solve(self, right: Array, transposed: bool = False) -> Array:
        """L⁻¹right or L⁻ᵀright, for a vector or a matrix."""
        columns = right.reshape(len(right), -1)
        # Solving for the transpose is nearer LAPACK's own layout, and saves copies.
        solved = lax.linalg.triangular_solve(
            self.root, columns.T, left_side=False, lower=True, transpose_a=not transposed
        )
        return solved.T.reshape(right.shape)


def inducing_moments(prior: Any, inducing_inputs: Array) -> tuple[Array, Array]:
    """μ(Z) and K(Z, Z) of a GPJax prior, with its jitter."""
    gram = prior.kernel.gram(inducing_inputs).as_matrix().astype(float)
    mean = prior.mean_function(inducing_inputs)[:, 0].astype(float)
    return mean, gram + prior.jitter * linalg.identity_like(gram)


def row_moments(prior: Any, inducing_inputs: Array, inputs: Array) -> tuple[Array, Array, Array]:
    """μ(X), the diagonal of K(X, X), and K(Z, X). As in GPJax, the diagonal has the jitter too."""
    return (
        prior.mean_function(inputs)[:, 0].astype(float),
        lineax.diagonal(prior.kernel.diagonal(inputs)).astype(float) + prior.jitter,
        _cross_covariance(prior.kernel, inducing_inputs, inputs).astype(float),
    )


def _cross_covariance(kernel: Any, inducing_inputs: Array, inputs: Array) -> Array:
    """K(Z, X). On a CPU it is built in strips, whose differences z − x stay in the cache."""
    count = max(STRIP_ELEMENTS // inputs.size, 1)
    if count >= len(inducing_inputs) or jax.default_backend() != "cpu":
        return kernel.cross_covariance(inducing_inputs, inputs)
    row = jax.checkpoint(lambda z: kernel.cross_covariance(z[None], inputs)[0], prevent_cse=False)
    return lax.map(row, inducing_inputs, batch_size=count)


class Projection(NamedTuple):
    """f(X) given v, row by row: N(offset + designᵀv, residual)."""

    offset: Array  # (n,)
    design: Array  # (m, n)
    residual: Array  # (n,)

    @classmethod
    def of(cls, inducing: Inducing, mean: Array, variance: Array, cross: Array) -> "Projection":
        design = inducing.solve(cross)
        # Rounding can take the difference below zero where a row lies on an inducing input.
        return cls(mean, design, jnp.maximum(variance - (design**2).sum(0), 0))

    def local(self, q: Dense) -> Array:
        """The design in q's own coordinates, of shape (latents, m, n)."""
        return jnp.einsum("rij,in->rjn", q.root, self.design)

    def marginals(self, q: Dense) -> tuple[Array, Array]:
        """The mean and variance of f(X) under q, each of shape (latents, n)."""
        return self.offset + q.mean @ self.design, self.residual + (self.local(q) ** 2).sum(-2)

    def natural_gradient(self, q: Dense, slopes: Array, curvatures: Array) -> tuple[Array, Array]:
        """The rows' share of g and H, from their expected slopes and curvatures in f."""
        local = self.local(q)
        return (local @ slopes[..., None])[..., 0], weighted_gram(local, curvatures)


def weighted_gram(design: Array, weights: Array) -> Array:
    """Σ weight_i a_i a_iᵀ over the columns a_i."""
    return jnp.einsum("...in,...jn->...ij", design * weights[..., None, :], design)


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


def chunk_rows(num_inducing: int) -> int:
    return max(CHUNK_ENTRIES // num_inducing, num_inducing)


def sum_over_chunks(fn: Callable[[Any, Array], Any], rows: Any, most: int) -> Any:
    """Add up `fn(chunk, is_counted)` over equal chunks of at most `most` rows.

    The last chunk overlaps the one before it, since padding would copy the data.
    """
    total = len(jax.tree.leaves(rows)[0])
    count = -(-total // most)
    size = -(-total // count)

    @jax.jit  # Its shapes and the loop then share one trace.
    def term(index: Array) -> Any:
        start = jnp.minimum(index * size, total - size)
        chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), rows)
        return fn(chunk, start + jnp.arange(size) >= index * size)

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, 0))
    return lax.fori_loop(0, count, lambda i, sums: jax.tree.map(jnp.add, sums, term(i)), zero)
