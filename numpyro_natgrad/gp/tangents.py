"""`SparseGP`'s marginals and dual step, with derivatives that avoid the Cholesky factor's.

A change δK in K(Z, Z) is D = L⁻¹δK L⁻ᵀ over v, and L⁻¹δL is Φ, the lower triangle of D with half
its diagonal. Written in those, a gradient takes half the large products that JAX's own would.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from numpyro_natgrad.geometry import Dense, linalg
from numpyro_natgrad.gp.holding import follow_prior
from numpyro_natgrad.gp.moments import RowMoments
from numpyro_natgrad.gp.projection import Inducing, Projection


class Factored(NamedTuple):
    """The prior of the inducing values. The rules below see only `mean` and `gram` move."""

    mean: Array
    gram: Array
    inducing: Inducing  # with its inverse


@jax.custom_jvp
def marginals(prior: Factored, rows: RowMoments, projection: Projection, q: Dense) -> Any:
    """`projection.marginals(q)`, where `projection` is that of `rows` under `prior`."""
    return projection.marginals(q)


@partial(marginals.defjvp, symbolic_zeros=True)
def _marginals_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    prior, rows, projection, q = primals
    design, (d_prior, d_rows, _, d_q) = projection.design, _filled(tangents)
    is_root_still = _is_still(tangents[3].root)
    if _is_still((tangents[0].gram, tangents[1])):
        mean, variance = projection.marginals(q)
        d_variance = jnp.zeros_like(variance)
        if not is_root_still:
            d_variance = 2 * (projection.local(q) * projection.local(d_q)).sum(-2)
        return (mean, variance), (d_q.mean @ design, d_variance)

    unwhiten, turn = prior.inducing.unwhiten, _lower_half(_whitened(prior, d_prior.gram))
    excess = q.root @ q.root.mT - linalg.identity_like(q.root)
    spread = unwhiten @ excess @ design
    half = -excess @ turn if is_root_still else d_q.root @ q.root.mT - excess @ turn
    d_mean = d_rows.mean + q.mean @ unwhiten.T @ d_rows.cross + (d_q.mean - q.mean @ turn) @ design
    d_variance = d_rows.variance + 2 * (spread * d_rows.cross).sum(-2)
    d_variance += 2 * (design * (half @ design)).sum(-2)
    moments = projection.offset + q.mean @ design, projection.variance_from(rows.cross, spread)
    return moments, (d_mean, d_variance)


@jax.custom_jvp
def followed(q: Dense, old: Inducing, new: Factored) -> Dense:
    """`follow_prior`, which costs nothing where the prior has not moved."""
    is_same = (old.root == new.inducing.root).all() & (old.mean == new.mean).all()
    return lax.cond(is_same, lambda: q, lambda: follow_prior(q, old, new.inducing))


@partial(followed.defjvp, symbolic_zeros=True)
def _followed_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    if not _is_still(tangents[:2]):
        return jax.jvp(
            lambda q, old, new: follow_prior(q, old, new.inducing), primals, _filled(tangents)
        )
    q, new, d_new = followed(*primals), primals[2], _filled(tangents[2])
    change, shift = _whitened(new, d_new.gram), d_new.mean @ new.inducing.unwhiten
    turn = _lower_half(change)
    # The prior's precision falls by D, and then v itself turns by Φ and shifts.
    d_mean = q.colour(q.pull(q.mean @ change + shift)) - q.mean @ turn.T - shift
    d_root = q.root @ _lower_half(q.root.mT @ change @ q.root) - turn @ q.root
    return q, Dense(d_mean, d_root)


def _whitened(prior: Factored, change: Array) -> Array:
    unwhiten = prior.inducing.unwhiten
    assert unwhiten is not None
    return unwhiten.T @ change @ unwhiten


def _lower_half(matrix: Array) -> Array:
    return jnp.tril(matrix) - matrix * linalg.identity_like(matrix) / 2


def _is_still(tangents: Any) -> bool:
    return all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents))


def _filled(tangents: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype) if _is_still(x) else x, tangents)
