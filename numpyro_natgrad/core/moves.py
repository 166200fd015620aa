"""The linear algebra of the rules: a slope g, a curvature H = G + I and a step size α give a move.

A move that would leave the cone of positive-definite precisions is NaN.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad.geometry import linalg
from numpyro_natgrad.geometry.linalg import Move

# A variance may grow tenfold in one step: the estimate says nothing about what lies further out.
MIN_PRECISION = 0.1
# It may shrink a thousandfold. An overshrunk direction would take many steps to regrow.
MAX_PRECISION = 1e3
# Newton's method gains a bit a step at the very edge of where the proximal step exists.
MAX_NEWTON_STEPS = 40


def from_precision(mean: Array, precision: Array) -> Move:
    """The move to N(mean, precision⁻¹)."""
    return Move(mean, linalg.root_from_precision(precision))


def from_covariance(mean: Array, covariance: Array) -> Move:
    """The move to N(mean, covariance)."""
    return Move(mean, linalg.cholesky(covariance))


def from_natural(shift: Array, precision: Array) -> Move:
    """The move to the natural parameters P′m′ = shift and P′ = precision."""
    root = linalg.root_from_precision(precision)
    return Move(linalg.times(root, linalg.times(root.mT, shift)), root)


def stepped_precision(curvature: Array, size: Array) -> Array:
    """I + αG, written so that a tiny curvature keeps its digits."""
    return (1 - size) * linalg.identity_like(curvature) + size * curvature


def default_move(
    slope: Array, curvature: Array, size: Array, clamp: Array, most: float = MAX_PRECISION
) -> Move:
    """The textbook step P′ = I + αG, P′m′ = −αg; with `clamp`, P′ is kept within safe bounds."""
    precision = stepped_precision(curvature, size)

    def clamped() -> tuple[Array, Array]:
        values, vectors = linalg.eigh(precision)
        values = jnp.maximum(jnp.abs(values), MIN_PRECISION)
        kept = jnp.minimum(values, most)
        # The mean moves by the whole curvature, however little the covariance may shrink. Far
        # softer directions wait: the stiff ones' gain would hide any harm done along them.
        values = jnp.maximum(values, values.max(-1, keepdims=True) / MAX_PRECISION)
        damped = linalg.times(vectors, linalg.times(vectors.mT, slope) * kept / values)
        return damped, linalg.compose(kept, vectors)

    def is_outside() -> Array:
        margin = linalg.cholesky(precision - MIN_PRECISION * linalg.identity_like(precision))
        return ~(jnp.isfinite(margin).all() & (jnp.abs(precision).sum(-1).max() < most))

    # An eigendecomposition costs ten factorisations, and is not needed near the optimum.
    needs_clamp = lax.cond(clamp, is_outside, lambda: jnp.array(False))
    slope, precision = lax.cond(needs_clamp, clamped, lambda: (slope, precision))
    root = linalg.root_from_precision(precision)
    return Move(-size * linalg.times(root, linalg.times(root.mT, slope)), root)


def spectral_move(
    slope: Array, curvature: Array, size: Array, root_of: Callable[[Array], Array]
) -> Move:
    """P′ = f(I + αG) and P′m′ = −αg, where `root_of` is √f on eigenvalues."""
    values, vectors = linalg.eigh(stepped_precision(curvature, size))
    factor = vectors / root_of(values)[..., None, :]
    mean = -size * linalg.times(factor, linalg.times(factor.mT, slope))
    if factor.shape[-1] == 1:
        return Move(mean, factor)
    # Forming P′ would square the condition number, and its factorisation could then fail.
    lower = jnp.linalg.qr(factor.mT, mode="r").mT
    return Move(mean, lower * jnp.sign(jnp.diagonal(lower, axis1=-2, axis2=-1))[..., None, :])


def proximal_move(slope: Array, curvature: Array, size: Array) -> Move:
    """Solve S′ − S′² = αG + auᵀ + uaᵀ, where a = αg and u = P′a = −m′.

    Given u, the root near I is a function of the right side's eigenvalues, which leaves Newton's
    method a vector to find. Its Jacobian is positive definite only where the objective has a
    local minimum, so the factorisation fails past the last solution.
    """
    identity, step = linalg.identity_like(curvature), size * slope
    tolerance = jnp.finfo(slope.dtype).eps ** 0.5

    def variances_at(back: Array) -> tuple[Array, Array]:
        cross = linalg.symmetrise(2 * step[..., :, None] * back[..., None, :])
        values, vectors = linalg.eigh(size * (curvature - identity) + cross)
        return 0.5 + jnp.sqrt(0.25 - values), vectors

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        back, _, count = state
        variances, vectors = variances_at(back)
        a, left, right = linalg.times(vectors.mT, step), variances[..., None], variances[:, None]
        # The divided differences of P′ by those eigenvalues.
        rates = 1 / (left * right * (left + right - 1))
        jacobian = identity * (1 - linalg.times(rates, a**2))[..., None]
        jacobian -= rates * a[..., :, None] * a[..., None, :]
        residual = a / variances - linalg.times(vectors.mT, back)
        change = linalg.times(vectors, from_natural(residual, jacobian).mean)
        return back + change, jnp.abs(change).max(), count + 1

    back, change, _ = lax.while_loop(
        lambda state: (state[1] > tolerance) & (state[2] < MAX_NEWTON_STEPS),
        improve,
        (jnp.zeros_like(step), jnp.ones((), step.dtype), jnp.array(0)),
    )
    back = jnp.where(change <= tolerance, back, jnp.nan)
    return from_covariance(-back, linalg.compose(*variances_at(back)))


def log_cholesky_step(root: Array, curvature: Array, size: Array) -> Array:
    """The factor L after the tangent δS = −αLGLᵀ, followed in (log diagonal, lower triangle)."""
    identity = linalg.identity_like(curvature)
    change = -size * (curvature - identity) * (jnp.tri(len(identity), dtype=bool) - identity / 2)
    growth = jnp.exp(jnp.diagonal(change, axis1=-2, axis2=-1))
    return jnp.tril(root + root @ change, -1) + identity * root * growth[..., None]
