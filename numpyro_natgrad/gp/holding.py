"""What stays fixed in q while its prior N(μ, LLᵀ) moves: q(v), q(u) or the sites.

q = N(m, S) is always stored over v = L⁻¹(u − μ), as a `Dense` block. Each choice says where
that block goes when the prior changes, and what this makes of the negative ELBO's gradient.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.geometry import Dense, linalg
from numpyro_natgrad.gp.projection import Inducing
from numpyro_natgrad.gp.triangular import solve
from numpyro_natgrad.trees import all_finite, choose


class Stance(NamedTuple):
    """q, and the expected slope and curvature in v of the likelihood's share of the loss."""

    mean: Array  # m
    excess: Array  # S − I
    slope: Array  # g
    curvature: Array  # H


class Holding(Protocol):
    def carry(self, q: Dense, old: Inducing, new: Inducing) -> Dense:
        """q over the new prior's v."""

    def gradient(self, at: Stance) -> tuple[Array, Array]:
        """The gradient by L⁻¹δμ, and by the symmetric L⁻¹δK L⁻ᵀ, with K(Z, X) unchanged."""


class HoldsWhitened:
    """q(v) stays, so only the projections L⁻¹K(Z, X) move."""

    def carry(self, q: Dense, old: Inducing, new: Inducing) -> Dense:
        return q

    def gradient(self, at: Stance) -> tuple[Array, Array]:
        by_root = -(at.excess @ at.curvature + jnp.outer(at.mean, at.slope))
        # L⁻¹δL is the lower triangle of L⁻¹δK L⁻ᵀ, with half its diagonal.
        return jnp.zeros_like(at.mean), (jnp.tril(by_root) + jnp.tril(by_root, -1).T) / 2


class HoldsValues:
    """q(u) stays."""

    def carry(self, q: Dense, old: Inducing, new: Inducing) -> Dense:
        # Written as a correction, so that a prior that has not moved leaves every digit alone.
        change = old.root - new.root
        mean = q.mean + new.whiten(change @ q.mean.T + (old.mean - new.mean)[:, None]).T
        return Dense(mean, q.root + jax.vmap(new.whiten)(change @ q.root))

    def gradient(self, at: Stance) -> tuple[Array, Array]:
        cross = at.excess @ at.curvature + jnp.outer(at.mean, at.slope + at.mean / 2)
        return -(at.slope + at.mean), -linalg.symmetrise(cross + (at.curvature + at.excess) / 2)


class HoldsSites:
    """The sites nat(q) − nat(prior) stay, over u − μ, so q follows its prior.

    This is the dual form of Adam, Chang, Khan and Solin (2021).
    """

    def carry(self, q: Dense, old: Inducing, new: Inducing) -> Dense:
        return follow_prior(q, old._replace(mean=new.mean), new)

    def gradient(self, at: Stance) -> tuple[Array, Array]:
        spread = at.excess @ (at.curvature + linalg.identity_like(at.curvature)) @ at.excess
        pull = at.excess @ (at.slope + at.mean) + at.mean / 2
        return jnp.zeros_like(at.mean), linalg.symmetrise(spread / 2 + jnp.outer(pull, at.mean))


def follow_prior(q: Dense, old: Inducing, new: Inducing) -> Dense:
    """q over the new prior's v, with the same sites over u."""
    # Hold q(u), then take a natural step of size 1 on the change in the prior's energy.
    held = HoldsValues().carry(q, old, new)
    change = linalg.symmetrise((held.root - q.root).mT @ (held.root + q.root))
    root = linalg.root_from_precision(linalg.identity_like(change) + change)
    slope = held.pull(held.mean) - q.pull(q.mean)
    shift = linalg.times(root, linalg.times(root.mT, slope))
    followed = Dense(held.mean - held.colour(shift), held.root @ root)
    # Indefinite sites can leave the cone under the new prior.
    return choose(all_finite(followed), followed, q)


def from_sites(vector: Array, matrix: Array, prior: Inducing) -> Dense:
    """q for the site exp(vectorᵀw − ½wᵀ matrix w), where w = u − μ."""
    whitened = linalg.symmetrise(prior.root.T @ matrix @ prior.root)
    identity, size = linalg.identity_like(whitened), jnp.abs(prior.root)
    # Rounding can take sharp sites out of the cone. A ridge as large as that error undoes it.
    rounding = jnp.finfo(matrix.dtype).eps * (size.T @ (jnp.abs(matrix) @ size.sum(1))).max()
    ridge = jnp.where(all_finite(linalg.cholesky(identity + whitened)), 0, rounding)
    root = linalg.root_from_precision((1 + ridge) * identity + whitened)
    return Dense((root @ (vector @ prior.root @ root))[None], root[None])


def to_sites(q: Dense, prior: Inducing) -> tuple[Array, Array]:
    """The inverse of `from_sites`."""
    identity = linalg.identity_like(prior.root)
    inverse = solve(q.root[0], identity)
    half = solve(prior.root, inverse.T @ inverse - identity, transposed=True)
    vector = solve(prior.root, inverse @ q.mean[0] @ inverse, transposed=True)
    return vector, linalg.symmetrise(solve(prior.root, half.T, transposed=True))
