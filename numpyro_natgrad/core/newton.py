"""Newton directions for the mean of a Gaussian whose covariance cannot hold the curvature.

The plain natural step of a diagonal Gaussian is a Jacobi iteration on the mean, which is slow or
divergent once parameters are correlated. Solving with the full Hessian has the same fixed point.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

QUICK_ITERATIONS = 30
THOROUGH_ITERATIONS = 2000
# A solve may stop once this share of its gain, at most, is still to be had.
LEFTOVER_GAIN = 0.01


class Solution(NamedTuple):
    direction: Array  # (H + damping)⁻¹g
    is_complete: Array  # if not, ½gᵀdirection is only a lower bound on the mean's gap
    was_hard: Array  # whether a quick solve would have missed most of the gain


def min_damping(dtype: DTypeLike) -> float:
    """The softest curvature, beside the unit diagonal, that rounding lets us tell from none."""
    return float(jnp.finfo(jnp.result_type(dtype)).eps) ** 0.8


def solve_directly(hessian: Array, slope: Array, damping: Array) -> Solution:
    """Solve with (HHᵀ)^½, which is |H| for a symmetric H.

    The estimate's error is a factor on the right, one for each direction probed. Symmetrising
    would spread the stiff directions' error over the soft ones; the polar factor does not.
    """
    vectors, values, _ = jnp.linalg.svd(hessian)
    floor = damping + jnp.finfo(values.dtype).eps * values[0]
    direction = vectors @ (slope @ vectors / (values + floor))
    return Solution(direction, damping < values[-1], jnp.array(False))


class _Iterate(NamedTuple):
    count: Array  # type: ignore[assignment]
    solution: Array
    residual: Array
    search: Array
    quick_gain: Array
    is_stopped: Array


def solve_iteratively(
    times: Callable[[Array], Array], slope: Array, damping: Array, thorough: Array
) -> Solution:
    """Conjugate gradients, in memory linear in the dimension."""
    size = jnp.maximum(jnp.abs(slope).max(), jnp.finfo(slope.dtype).tiny)
    slope = slope / size
    limit = jnp.where(thorough, THOROUGH_ITERATIONS, QUICK_ITERATIONS)
    # What is left to gain is at most |residual|² over the softest curvature. A quick solve
    # takes that to be moderate; a thorough one assumes the worst.
    softest = jnp.where(thorough, damping, jnp.maximum(damping, LEFTOVER_GAIN))

    def is_solved(it: _Iterate) -> Array:
        return it.residual @ it.residual <= LEFTOVER_GAIN * softest * (slope @ it.solution)

    def advance(it: _Iterate) -> _Iterate:
        product = times(it.search) + damping * it.search
        curvature, length = it.search @ product, it.residual @ it.residual
        is_convex = curvature > 0
        rate = length / jnp.abs(curvature)
        # Past negative curvature the recurrence means nothing: keep what has been found.
        rate = jnp.where(is_convex | (it.count == 0), rate, 0)
        rate = jnp.where(jnp.isfinite(rate), rate, 0)
        solution, residual = it.solution + rate * it.search, it.residual - rate * product
        search = residual + (residual @ residual / length) * it.search
        quick_gain = jnp.where(it.count < QUICK_ITERATIONS, slope @ solution, it.quick_gain)
        return _Iterate(it.count + 1, solution, residual, search, quick_gain, ~is_convex)

    zero = jnp.zeros((), slope.dtype)
    start = _Iterate(jnp.array(0), jnp.zeros_like(slope), slope, slope, zero, jnp.array(False))
    end = lax.while_loop(
        lambda it: (it.count < limit) & ~it.is_stopped & ~is_solved(it), advance, start
    )
    is_complete = thorough & is_solved(end)
    return Solution(size * end.solution, is_complete, slope @ end.solution > 2 * end.quick_gain)
