"""Estimate the natural gradient of a dense Gaussian over globals θ, and of its groups' sites.

A group is u = loc(θ) + root(θ) ε. Each of θ's cubature points goes with ±ε, and opposite points
share their ε. Sums and differences then keep θ's slopes apart from the groups' noise, which
would otherwise grow with their number. One evaluation serves all the groups at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.batching import footprint, map_in_chunks
from numpyro_natgrad.core.cubature import MIN_DIRECTIONS, Probes, draw_probes, standard_normal
from numpyro_natgrad.core.estimators import SEARCH_DIRECTIONS, Estimate, differentiate, few_of
from numpyro_natgrad.geometry import Dense, Sites, linalg, small
from numpyro_natgrad.geometry.product import Product, by_row
from numpyro_natgrad.geometry.sites import Curvature
from numpyro_natgrad.trees import all_finite, choose

# A direction has four points here, and two in the plain cubature.
QUICK_DIRECTIONS = SEARCH_DIRECTIONS // 2
# A group learns its shape from this many draws for each of its coordinates, at the least.
DRAWS_PER_WIDTH = 4
# Within this gain of its optimum a group takes the unbiased estimate. Further out, it takes the
# one that is exact for a Gaussian likelihood.
NEAR_GAIN = 0.5
# The groups' prior precision changes by at most this many e-folds a step. While their sites are
# wrong, it would pay θ to silence them by closing the funnel, and it is slow to open again.
PRIOR_E_FOLDS = 2.0

Context = tuple[Any, Any]  # (blocks, others)


class _Point(NamedTuple):
    """What one value of θ gives, with ±ε."""

    value: Array
    gradient: Array  # by θ
    loc: Array
    root: Array
    offset: Array  # root ε
    even: Array  # the parts of the covariance times ∇ᵤ(log q − log p) that are even and odd in ε
    odd: Array


@dataclass(frozen=True)
class Grouped:
    """The loss of the blocks (θ's, the sites)."""

    # Of the draws (θ, ε): −log p − log det root.
    energy: Callable[[tuple[Array, Array], Context], Array]
    # Given θ: loc, root, and the diagonal of the prior's precision.
    conditional: Callable[[Array, Context], tuple[Array, Array, Array]]
    probes: Probes
    noise: Array  # (1 + directions, rows, n): ε at the centre, then along each direction
    forward: bool

    @classmethod
    def draw(
        cls, key: Array, q: Product, energy: Any, conditional: Any, forward: bool
    ) -> "Grouped":
        dim, sites = q.blocks[0].width, q.blocks[1]
        least = max(MIN_DIRECTIONS // 2, DRAWS_PER_WIDTH * sites.width)
        count, keys = dim * math.ceil(least / dim), jax.random.split(key)
        noise = standard_normal(keys[0], (1 + count, *sites.mean.shape))
        return cls(energy, conditional, draw_probes(keys[1], dim, count), noise, forward)

    def estimate(self, q: Product, others: Any) -> Estimate:
        dense: Any = q.blocks[0]
        probes, context, weight = self.probes, (q.blocks, others), q.weights[1]
        share = by_row(jnp.where(weight > 0, 1 / weight, 0), self.noise[0])

        def visit(theta: Array, noise: Array) -> _Point:
            gradient = differentiate(lambda draws: self._log_ratio(q, draws, context), self.forward)
            values, (by_theta, by_noise) = jax.vmap(lambda e: gradient((theta, e)))(_both(noise))
            loc, root, _ = self.conditional(theta, context)
            plus, minus = linalg.times(root, share * by_noise)
            offset, parts = linalg.times(root, noise), ((plus + minus) / 2, (plus - minus) / 2)
            return _Point(values.mean(), by_theta.mean(0), loc, root, offset, *parts)

        points = self._map(visit, probes, q, context)
        gradients = dense.pull(points.gradient)[:, 0] / q.weights[0]
        odd = probes.odd_part(gradients)
        curvature = dense.curvature(odd[:, None], probes.offsets[:, None], 0.0)
        sites, slope, site_curvature = self._fit_sites(dense, q.blocks[1], points)  # type: ignore[arg-type]
        quick = probes.first(QUICK_DIRECTIONS)
        return Estimate(
            loss=quick.mean(few_of(points.value, probes, quick)) - self._entropy(q),
            slope=q.join([probes.mean(gradients)[None], slope]),
            curvatures=(curvature, site_curvature),
            is_finite_at_mean=jnp.isfinite(self.energy((dense.mean, 0 * self.noise[0]), context)),
            hessian_factors=None,
            hessian_times=lambda vector: vector,  # never asked for
            loss_at_mean=points.value[0] - self._entropy(q),
            reach=q.join([self._reach(dense.mean, context), jnp.full_like(slope, jnp.inf)]),
            blocks=(dense, choose(all_finite(sites), sites, q.blocks[1])),
        )

    def loss(self, q: Product, others: Any) -> Array:
        return self._loss(self.probes, q, others)

    def quick_loss(self, q: Product, others: Any) -> Array:
        return self._loss(self.probes.first(QUICK_DIRECTIONS), q, others)

    def _loss(self, probes: Probes, q: Product, others: Any) -> Array:
        context = q.blocks, others

        def visit(theta: Array, noise: Array) -> Array:
            return jax.vmap(lambda e: self._log_ratio(q, (theta, e), context))(_both(noise)).mean()

        return probes.mean(self._map(visit, probes, q, context)) - self._entropy(q)

    def _reach(self, theta: Array, context: Context) -> Array:
        def log_precision(theta: Array) -> Array:
            precision = self.conditional(theta, context)[2]
            return jnp.log(jnp.where(precision > 0, precision, 1)).sum() / len(precision)

        slope = differentiate(log_precision, self.forward)(theta)[1]
        return PRIOR_E_FOLDS / jnp.abs(jnp.nan_to_num(slope))

    def _entropy(self, q: Product) -> Array:
        return q.select((True, False)).entropy()

    def _log_ratio(self, q: Product, draws: tuple[Array, Array], context: Context) -> Array:
        """log q(u | θ) − log p, which does not vary with ε once the conditional is exact."""
        density = -(draws[1] ** 2 + math.log(2 * math.pi)).sum(-1) / 2
        return self.energy(draws, context) + (q.weights[1] * density).sum()

    def _map(self, visit: Callable, probes: Probes, q: Product, context: Context) -> Any:
        dense, count = q.blocks[0], len(probes.weights)
        thetas = dense.mean + dense.colour(probes.points[:, None])
        elements = 2 * footprint(self.energy, (dense.mean, self.noise[0]), context)[0]

        def at(index: Array) -> Any:
            return visit(thetas[index], self.noise[jnp.where(index > count, index - count, index)])

        # Each point is two draws already, and more copies of the groups would leave the cache.
        return map_in_chunks(at, jnp.arange(len(thetas)), elements, least=1)

    def _fit_sites(
        self, dense: Dense, sites: Sites, points: _Point
    ) -> tuple[Sites, Array, Curvature]:
        """The centred sites, their slope and their curvature.

        These are the loss's exact gradient, in the Fisher metric of the average conditional.
        """
        probes, offsets = self.probes, self.probes.points
        weights = jnp.concatenate([jnp.zeros(1), probes.weights, probes.weights])

        def typical(values: Array) -> Array:
            """A mean that, unlike the cubature's, has no negative weight."""
            return jnp.tensordot(weights / weights.sum(), values, 1)

        def along_theta(values: Array) -> Array:
            odd = probes.odd_part(values.reshape(len(values), -1))
            return (odd.T @ probes.offsets).reshape(*values.shape[1:], -1)

        def as_map(local: Array) -> Array:
            """From a matrix that acts on θ's local coordinates, the map of (θ, 1)."""
            matrix = dense.push(local.reshape(-1, 1, dense.width)).reshape(local.shape)
            return jnp.concatenate([matrix, -matrix @ dense.mean.T], -1)

        covariances = small.product(points.root, points.root.mT)
        root = small.cholesky(typical(covariances))
        whitener, drift = small.invert_lower(root), along_theta(points.loc - points.loc[0])
        bend = points.loc - points.loc[0] - jnp.einsum("rnd,pd->prn", drift, offsets)
        even, odd, offset, bend = (
            linalg.times(whitener, x) for x in (points.even, points.odd, points.offset, bend)
        )
        slope, cross = probes.mean(even), along_theta(even)

        # In a funnel the conditional's size and mean vary with θ, which makes its shape stiffer.
        sizes = small.sandwich(whitener, covariances)
        stiffness = typical((sizes**2).sum((-2, -1)))[:, None, None] / sites.width
        bending = 2 * typical((bend * linalg.times(sizes, bend)).sum(-1))[:, None, None]
        unbiased = probes.mean(_outer(odd, offset) + 2 * _outer(even, bend)) / (stiffness + bending)
        spread = small.invert_lower(small.cholesky(typical(_outer(offset, offset))))
        fitted = small.product(typical(_outer(odd, offset)), small.product(spread.mT, spread))
        gain = (slope**2).sum(-1) / 2 + ((fitted / stiffness) ** 2).sum((-2, -1)) / 4
        excess = jnp.where(gain[:, None, None] < NEAR_GAIN, unbiased, fitted / stiffness)
        inner = linalg.symmetrise(excess) + linalg.identity_like(excess)
        slope, cross = slope / stiffness[..., 0], cross / stiffness
        curvature = Curvature(inner, cross, as_map(cross), as_map(drift))
        return sites.centred(points.loc[0], root), slope, curvature


def _both(values: Array) -> Array:
    return jnp.stack([values, -values])


def _outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]
