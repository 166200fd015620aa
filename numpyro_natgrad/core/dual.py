"""Let q follow its prior while the Optax parameters move (Adam, Chang, Khan and Solin 2021).

The sites λ = nat(q) − nat(prior) stay fixed, but are never stored. The follower is
nat(q) + nat(new prior) − nat(old prior), which in q's local coordinates is a natural step of
size 1 on the change in the prior's energy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.estimators import differentiate, per_unit_weight
from numpyro_natgrad.geometry import Block, linalg
from numpyro_natgrad.geometry.product import Product

# The weighted negative log prior of one draw for each block.
Energy = Callable[[Sequence[Array]], Array]


class Prior(NamedTuple):
    """Its energy is quadratic, up to a term that no parameter changes, and couples no two rows."""

    blocks: tuple[int, ...]  # those that follow it
    energy_at: Callable[[Any], Energy]  # given the Optax parameters


def follower(
    q: Product, prior: Prior, others: Any, forward: bool
) -> Callable[[Any], tuple[Product, Array]]:
    """The map from new parameters to q at fixed sites, and to whether any row had to stay put."""

    @partial(jax.jit, inline=True)  # keeps the trace, so that the model's Python code runs once
    def expansions(others: Any) -> list[tuple[Array, Any]]:
        energy = prior.energy_at(others)
        return [_expansion(q, index, energy, forward) for index in prior.blocks]

    before = expansions(others)

    def follow(others: Any) -> tuple[Product, Array]:
        changes = jax.tree.map(jnp.subtract, expansions(others), before)
        blocks, has_stayed = list(q.blocks), jnp.array(False)
        for index, change in zip(prior.blocks, changes, strict=True):
            blocks[index], stays = tilted(blocks[index], *change)
            has_stayed |= stays.any()
        return q._replace(blocks=tuple(blocks)), has_stayed

    return follow


def tilted(block: Block, slope: Array, curvature: Any) -> tuple[Block, Array]:
    """The block times exp(−slopeᵀε − ½εᵀ curvature ε), and the rows that stayed as they were.

    Those are the rows that would have left the cone, as indefinite sites can make them.
    """

    def times(slope: Array, curvature: Any) -> Block:
        return block.step(slope, curvature, _tilt, jnp.ones(()))

    trial = times(*jax.lax.stop_gradient((slope, curvature)))
    rows = jnp.column_stack([trial.mean, trial.log_det()])
    stays = ~jnp.isfinite(rows).all(-1)
    # Choosing between the results instead would put NaN in the gradient.
    return times(*(jnp.where(stays, 0, part.T).T for part in (slope, curvature))), stays


def _tilt(slope: Array, curvature: Array) -> linalg.Move:
    root = linalg.root_from_precision(linalg.identity_like(curvature) + curvature)
    return linalg.Move(-linalg.times(root, linalg.times(root.mT, slope)), root)


def _expansion(q: Product, index: int, energy: Energy, forward: bool) -> tuple[Array, Any]:
    """The energy's slope and curvature in one block's local coordinates, per unit of weight."""
    block, means = q.blocks[index], [block.mean for block in q.blocks]
    share = q.split(jnp.broadcast_to(per_unit_weight(q), (q.dim,)))[index]

    def local_energy(noise: Array) -> Array:
        return energy([*means[:index], block.mean + block.colour(noise), *means[index + 1 :]])

    # Rows are independent, so each axis is probed in all of them at once.
    axes = jnp.eye(block.width).reshape(block.width, 1, *block.mean.shape[1:])
    axes = jnp.broadcast_to(axes, (block.width, *block.mean.shape))
    gradient, origin = differentiate(local_energy, forward), jnp.zeros_like(block.mean)
    slope, images = jax.vmap(
        lambda axis: jax.jvp(lambda noise: share * gradient(noise)[1], [origin], [axis]),
        out_axes=(None, 0),
    )(axes)
    return slope, block.curvature(images, axes, 0.0)
