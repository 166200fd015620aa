"""Estimate a loss whose energy integrates over some of q's blocks by itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.batching import footprint, map_in_chunks
from numpyro_natgrad.core.cubature import MAX_FRAME_DIM, Probes
from numpyro_natgrad.core.estimators import (
    HESSIAN_DIRECTIONS,
    SEARCH_DIRECTIONS,
    Cubature,
    Estimate,
    Estimator,
    differentiate,
    per_unit_weight,
    pull_back,
)
from numpyro_natgrad.geometry.product import Product

# Of (draws, blocks), each with one entry a block.
Energy = Callable[[tuple[Any, Any]], Array]


@dataclass(frozen=True)
class Integrated:
    """The loss E[energy] − entropy, where the cubature leaves out the flagged blocks.

    The "draw" of such a block is its mean, and the energy reads its spread from the block.
    """

    energy_at: Callable[[Any], Energy]  # given the other parameters
    flags: tuple[bool, ...]
    probes: Probes | None  # over the remaining blocks, if there are any
    forward: bool = False

    def estimate(self, q: Product, others: Any) -> Estimate:
        energy, own = self.energy_at(others), q.select(self.flags)
        value, gradient = differentiate(
            lambda blocks: self._expectation(energy, self.probes, self._rest(q), blocks),
            self.forward,
        )(own.blocks)
        slope, curvatures = pull_back(own, gradient)
        loss, is_finite_at_mean = value - q.entropy(), jnp.array(True)
        if self.probes is None:
            point = jax.tree.map(jnp.zeros_like, q).with_mean(q.mean()).blocks
            is_finite_at_mean = jax.lax.cond(
                jnp.isfinite(value),
                lambda: is_finite_at_mean,
                lambda: jnp.isfinite(energy((q.split(q.mean()), point))),
            )
        else:
            rest = self._rest(q)
            drawn = self._cubature(energy, self.probes, rest).estimate(rest, own.blocks)
            loss, is_finite_at_mean = drawn.loss - own.entropy(), drawn.is_finite_at_mean
            slope = q.join(self._merge(rest.split(drawn.slope), own.split(slope)))
            curvatures = self._merge(drawn.curvatures, curvatures)
        return Estimate(loss, slope, curvatures, is_finite_at_mean, *self._hessian(energy, q))

    def loss(self, q: Product, others: Any) -> Array:
        return self._loss(self.probes, q, others)

    def quick_loss(self, q: Product, others: Any) -> Array:
        return self._loss(self.probes and self.probes.first(SEARCH_DIRECTIONS), q, others)

    def _loss(self, probes: Probes | None, q: Product, others: Any) -> Array:
        own = q.select(self.flags).blocks
        return self._expectation(self.energy_at(others), probes, self._rest(q), own) - q.entropy()

    def _expectation(self, energy: Energy, probes: Probes | None, rest: Product, own: Any) -> Array:
        if probes is None:
            return energy((tuple(block.mean for block in own), own))
        return self._cubature(energy, probes, rest).expectation(probes, rest, (rest.blocks, own))

    def _cubature(self, energy: Energy, probes: Probes, rest: Product) -> Cubature:
        """Its "other parameters" are the flagged blocks."""

        def of_rest(draw: Array, context: tuple[Any, Any]) -> Array:
            draws = self._merge(rest.split(draw), [block.mean for block in context[1]])
            return energy((draws, self._merge(*context)))

        return Cubature(of_rest, probes, self.forward)

    def _hessian(self, energy: Energy, q: Product) -> tuple[Any, Callable[[Array], Array]]:
        """The Hessian of all the means, by finite differences at the same few points."""
        if q.is_one_dense:
            return None, lambda vector: vector  # never asked for
        rest, own = self._rest(q), q.select(self.flags)
        offsets = jnp.zeros((1, 0))
        if self.probes is not None:
            offsets = self.probes.first(HESSIAN_DIRECTIONS).offsets
            offsets = jnp.concatenate([offsets, -offsets])

        def slope(noise: tuple[Array, Array]) -> Array:
            def at(offset: Array) -> Array:
                def local(noise: tuple[Array, Array]) -> Array:
                    drawn = rest.split(rest.mean() + rest.colour(noise[0] + offset))
                    means = own.split(own.mean() + own.colour(noise[1]))
                    return energy((self._merge(drawn, means), q.blocks))

                by_rest, by_own = differentiate(local, self.forward)(noise)[1]
                return q.join(self._merge(rest.split(by_rest), own.split(by_own)))

            return jax.vmap(at)(offsets).mean(0) * per_unit_weight(q)

        origin = jnp.zeros(rest.dim), jnp.zeros(own.dim)
        base, span = slope(origin), jnp.finfo(origin[1].dtype).eps ** (1 / 4)

        def times(vector: Array) -> Array:
            length = span / jnp.linalg.norm(vector)
            parts = (length * vector[q.coordinates(f)] for f in (self._others, self.flags))
            return (slope((next(parts), next(parts))) - base) / length

        if q.dim > MAX_FRAME_DIM:
            return None, times
        # Each side moves alone, so that what only the other side changes is computed once.
        images = jnp.zeros((q.dim, q.dim))
        for flags, size, moved in (
            (self._others, rest.dim, lambda axis: slope((span * axis, origin[1]))),
            (self.flags, own.dim, lambda axis: slope((origin[0], span * axis))),
        ):
            if size:
                axes = jnp.eye(size)
                elements = footprint(lambda axis, _, fn=moved: fn(axis), axes[0], None)[0]  # type: ignore[misc]
                rows = (map_in_chunks(moved, axes, elements) - base) / span
                images = images.at[q.coordinates(flags)].set(rows)
        return (images, jnp.eye(q.dim)), times

    @property
    def _others(self) -> tuple[bool, ...]:
        return tuple(not flag for flag in self.flags)

    def _rest(self, q: Product) -> Product:
        return q.select(self._others)

    def _merge(self, rest: Sequence[Any], own: Sequence[Any]) -> tuple[Any, ...]:
        sources = iter(rest), iter(own)
        return tuple(next(sources[flag]) for flag in self.flags)


@dataclass(frozen=True)
class Carried:
    """The loss of a q that moves with the other parameters, from where they are in this step."""

    estimator: Estimator
    carry: Callable[[Any, Any], Any]  # (blocks, others) -> blocks

    def estimate(self, q: Product, others: Any) -> Estimate:
        return self.estimator.estimate(q, others)

    def loss(self, q: Product, others: Any) -> Array:
        return self.estimator.loss(q._replace(blocks=self.carry(q.blocks, others)), others)

    def quick_loss(self, q: Product, others: Any) -> Array:
        return self.estimator.quick_loss(q._replace(blocks=self.carry(q.blocks, others)), others)
