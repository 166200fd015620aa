"""Gaussians whose covariance is diagonal plus low rank. Nothing here is of size n × n.

The natural gradient is G projected onto the family, which has three parts: the covariance
within the factor's span (`inner`), the turning of that span (`outer`), and the diagonal.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_natgrad.geometry import linalg
from numpyro_natgrad.trees import blend

# A column of zeros has no direction and no gradient, so every column keeps this much variance.
MIN_COLUMN_VARIANCE = 1e-4
# Below this variance a column counts as switched off: turning it gains next to nothing.
FAINT_COLUMN_VARIANCE = 0.1
# A scale that the factor has made irrelevant would drift to zero, and take all the digits with it.
DIAGONAL_DAMPING = 0.05
# The factor grows only once the scales are about right, or it would be spent on making up for them.
SCALE_ERROR = 0.5


class Curvature(NamedTuple):
    inner: Array  # (rows, rank, rank): QᵀHQ, for the span's orthonormal basis Q
    outer: Array  # (rows, n, rank): the part of HQ outside the span
    diagonal: Array  # (rows, n): the natural gradient of the log precisions


class Span(NamedTuple):
    """The polar form of a factor, Q · V diag(√variance) Vᵀ, which varies smoothly with it."""

    basis: Array
    variance: Array
    axes: Array

    @classmethod
    def of(cls, factor: Array) -> "Span":
        left, values, right = jnp.linalg.svd(factor, full_matrices=False)
        return cls(left @ right, values**2, right.mT)

    def matrix(self, values: Array) -> Array:
        return linalg.compose(values, self.axes)

    def power(self, exponent: float, vectors: Array) -> Array:
        """(I + factor factorᵀ)^exponent times each vector."""
        core = self.matrix((1 + self.variance) ** exponent - 1)
        inside = jnp.einsum("rik,...ri->...rk", self.basis, vectors)
        return vectors + jnp.einsum("rik,...rk->...ri", self.basis @ core, inside)

    def diagonal_of_power(self, exponent: float) -> Array:
        core = self.matrix((1 + self.variance) ** exponent - 1)
        diagonal = 1 + ((self.basis @ core) * self.basis).sum(-1)
        return jnp.maximum(diagonal, jnp.finfo(diagonal.dtype).eps)

    def diagonal_metric(self) -> Array:
        """The row sums of the diagonal's Fisher matrix, which bound it, with some damping."""
        return (1 - DIAGONAL_DAMPING) * self.diagonal_of_power(-2) + DIAGONAL_DAMPING

    def split(self, times_basis: Array, diagonal: Array) -> Curvature:
        inner = self.basis.mT @ times_basis
        natural = diagonal / self.diagonal_metric()
        return Curvature(linalg.symmetrise(inner), times_basis - self.basis @ inner, natural)


class LowRank(NamedTuple):
    """Independent Gaussians N(mean, diag(scale) (I + factor factorᵀ) diag(scale)), one a row."""

    mean: Array  # (rows, n)
    scale: Array  # (rows, n)
    factor: Array  # (rows, n, rank)

    @property
    def width(self) -> int:
        return self.factor.shape[-1]

    def span(self) -> Span:
        # A zero factor is a saddle point. Any generic basis leaves it; an axis-aligned one may not.
        generic = np.random.default_rng(0).standard_normal(self.factor.shape[1:])
        is_zero = ~self.factor.any((-2, -1), keepdims=True)
        return Span.of(jnp.where(is_zero, 1e-12 * generic.astype(self.factor.dtype), self.factor))

    def colour(self, noise: Array) -> Array:
        return self.scale * self.span().power(0.5, noise)

    def pull(self, gradient: Array) -> Array:
        return self.span().power(0.5, self.scale * gradient)

    def push(self, slope: Array) -> Array:
        return self.span().power(-0.5, slope) / self.scale

    def log_det(self) -> Array:
        return jnp.log(self.scale).sum(-1) + jnp.log1p(self.span().variance).sum(-1) / 2

    def sd(self) -> Array:
        return self.scale * jnp.sqrt(1 + (self.factor**2).sum(-1))

    def conditional_sd(self) -> Array:
        return self.scale

    def curvature(self, left: Array, right: Array, offset: Array | float) -> Curvature:
        span = self.span()
        shift = jnp.reshape(offset, (-1, 1))
        inside = jnp.einsum("rik,pri->prk", span.basis, left)
        times_basis = jnp.einsum("pri,prk->rik", right, inside) + shift[..., None] * span.basis
        diagonal = (span.power(-0.5, left) * span.power(-0.5, right)).sum(0)
        return span.split(times_basis, diagonal + (shift - 1) * span.diagonal_of_power(-1))

    def curvature_from(self, gradient: "LowRank") -> Curvature:
        span = self.span()
        variance = jnp.maximum(span.variance, MIN_COLUMN_VARIANCE)
        columns = gradient.factor @ span.matrix(jnp.sqrt(1 + 1 / variance))
        times_basis = jnp.moveaxis(span.power(0.5, jnp.moveaxis(columns, -1, 0)), 0, -1)
        diagonal = self.scale * gradient.scale - (gradient.factor * self.factor).sum(-1)
        return span.split(times_basis, diagonal)

    def excess(self, curvature: Curvature) -> Curvature:
        span = self.span()
        active = span.matrix(jnp.sqrt(span.variance / (span.variance + FAINT_COLUMN_VARIANCE)))
        inner = active @ (curvature.inner - linalg.identity_like(active)) @ active
        diagonal = curvature.diagonal * jnp.sqrt(span.diagonal_metric())
        return Curvature(inner, 2**0.5 * curvature.outer @ active, diagonal)

    def step(
        self, slope: Array, curvature: Curvature, mover: linalg.Mover, size: Array
    ) -> "LowRank":
        span = self.span()
        rows, n, rank = self.factor.shape
        inner = mover(jnp.zeros((rows, rank), slope.dtype), curvature.inner).root
        is_early = (jnp.maximum(-curvature.diagonal, 0) ** 2).mean(-1) > SCALE_ERROR**2 / 4
        is_early |= (slope**2).mean(-1) > 1
        widening = jnp.maximum(jnp.linalg.norm(inner, axis=-2, keepdims=True), 1)
        inner = jnp.where(is_early[:, None, None], inner / widening, inner)
        root = span.matrix(jnp.sqrt(1 + span.variance)) @ inner
        variance, axes = linalg.eigh(root @ root.mT)
        spread = linalg.compose(jnp.sqrt(jnp.maximum(variance - 1, MIN_COLUMN_VARIANCE)), axes)

        # Where the span is far too wide, the inner step's precision holds the turn back as well.
        turn = curvature.outer @ inner @ inner.mT @ span.matrix((1 + span.variance) ** -0.5)
        turn = size * turn / jnp.sqrt(1 + (turn**2).sum(-2, keepdims=True))
        factor = Span.of(span.basis - turn).basis @ spread

        diagonal = 1 + curvature.diagonal.reshape(-1, 1, 1)
        change = mover(jnp.zeros((rows * n, 1), slope.dtype), diagonal).root.reshape(rows, n)
        mean = self.mean - size * self.colour(slope)
        return LowRank(mean, self.scale * change, factor / change[..., None])

    def distance(self, other: "LowRank") -> Array:
        span, ratio = self.span(), other.scale / self.scale
        columns = jnp.moveaxis(ratio[..., None] * other.factor - self.factor, -1, 0)
        change = jnp.moveaxis(span.power(-0.5, columns), 0, -1)
        change = change @ span.matrix(jnp.sqrt(span.variance / (1 + span.variance)))
        return (change**2).sum() / 2 + (((ratio - 1) * span.diagonal_of_power(-1)) ** 2).sum()

    def averaged(self, other: "LowRank", weight: Array) -> "LowRank":
        # The span of scale × factor is what must stay put, to far better than the scale's jitter.
        old, new = (q._replace(factor=q.scale[..., None] * q.factor) for q in (self, other))
        mean, scale, factor = blend(weight, old, new)
        return LowRank(mean, scale, factor / scale[..., None])

    def scaled(self, factor: Array) -> "LowRank":
        return LowRank(self.mean, factor * self.scale, self.factor)
