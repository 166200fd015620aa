"""A GPJax prior's means and covariances at the inducing inputs Z and the rows X.

GPJax maps a kernel over pairs of inputs. On a CPU that stores every difference z − x, and its
gradient then costs as much as all of a step's linear algebra. Here the same kernel is evaluated
in a cheaper order.
"""

import copy
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax
from gpjax import kernels
from gpjax.parameters import val
from jax import Array, lax

from numpyro_natgrad.geometry import linalg

# Kernels that are smooth functions of the squared distance. A rough one's derivative by it is
# unbounded, which would magnify the rounding in `_squared_distances`' gradient.
RADIAL = kernels.RBF, kernels.Matern32, kernels.Matern52, kernels.RationalQuadratic
# Their distances are written out column by column, which takes too long to compile beyond this.
MAX_COLUMNS = 64
# Any other kernel is built in strips of so many differences, which stay in the cache.
STRIP_ELEMENTS = 2**17

_COMBINATIONS = {kernels.SumKernel: operator.add, kernels.ProductKernel: operator.mul}


class RowMoments(NamedTuple):
    mean: Array  # μ(X)
    variance: Array  # the diagonal of K(X, X)
    cross: Array  # K(Z, X)


def inducing_moments(prior: Any, inducing_inputs: Array) -> tuple[Array, Array]:
    """μ(Z) and K(Z, Z), with the prior's jitter."""
    if _is_pairwise(prior.kernel):
        gram = _covariance(prior.kernel, inducing_inputs, inducing_inputs)
    else:
        gram = prior.kernel.gram(inducing_inputs).as_matrix()
    mean, gram = prior.mean_function(inducing_inputs)[:, 0].astype(float), gram.astype(float)
    return mean, gram + prior.jitter * linalg.identity_like(gram)


def row_moments(prior: Any, inducing_inputs: Array, inputs: Array) -> RowMoments:
    """As in GPJax, the variances have the jitter too."""
    if _is_pairwise(prior.kernel):
        cross = _covariance(prior.kernel, inducing_inputs, inputs)
    else:
        cross = prior.kernel.cross_covariance(inducing_inputs, inputs)
    return RowMoments(
        prior.mean_function(inputs)[:, 0].astype(float),
        lineax.diagonal(prior.kernel.diagonal(inputs)).astype(float) + prior.jitter,
        cross.astype(float),
    )


def _is_pairwise(kernel: Any) -> bool:
    """Whether GPJax would call the kernel on each pair, on a device where that is slow."""
    overrides = (
        getattr(type(kernel), name) is not getattr(kernels.AbstractKernel, name)
        for name in ("gram", "cross_covariance")
    )
    is_dense = type(kernel.compute_engine) is kernels.DenseKernelComputation
    return is_dense and not any(overrides) and jax.default_backend() == "cpu"


def _covariance(kernel: Any, left: Array, right: Array) -> Array:
    """`kernel(z, x)` for each row z of `left` and x of `right`."""
    if combine := _COMBINATIONS.get(type(kernel)):
        return functools.reduce(combine, (_covariance(k, left, right) for k in kernel.kernels))
    # The gradient of the distances takes differences of large sums, which float32 cannot afford.
    is_precise = jnp.result_type(left, right) == jnp.dtype("float64")
    if type(kernel) in RADIAL and is_precise and left.shape[1] <= MAX_COLUMNS:
        return _radial_covariance(kernel, left, right)

    def row(z: Array) -> Array:
        return jax.vmap(lambda x: kernel(z, x))(right)

    count = max(STRIP_ELEMENTS // max(right.size, 1), 1)
    if count >= len(left):
        return jax.vmap(row)(left)
    return lax.map(jax.checkpoint(row, prevent_cse=False), left, batch_size=count)


def _radial_covariance(kernel: Any, left: Array, right: Array) -> Array:
    """The kernel between 0 and each scaled distance, on a line and with a lengthscale of 1."""
    squares = _squared_distances(
        *(kernel.slice_input(x) / val(kernel.lengthscale) for x in (left, right))
    )
    on_line = copy.copy(kernel)
    object.__setattr__(on_line, "active_dims", slice(None))
    object.__setattr__(on_line, "lengthscale", jnp.ones(()))
    distances = jnp.sqrt(squares + jnp.finfo(squares.dtype).tiny)  # whose gradient is finite at 0
    return jax.vmap(jax.vmap(lambda distance: on_line(distance[None], jnp.zeros(1))))(distances)


@jax.custom_jvp
def _squared_distances(left: Array, right: Array) -> Array:
    columns = ((z[:, None] - x) ** 2 for z, x in zip(left.T, right.T, strict=True))
    return functools.reduce(operator.add, columns)


@_squared_distances.defjvp
def _squared_distances_jvp(points: tuple[Array, ...], moves: tuple[Array, ...]) -> Any:
    """2(z − x)ᵀ(δz − δx) as two matrix products, about a centre that keeps their terms small."""

    def one_side(moving: Array, move: Array, still: Array) -> tuple[Array, Array]:
        return jnp.c_[move, (moving * move).sum(1)], jnp.c_[-still, jnp.ones(len(still))]

    left, right = (x - points[0].mean(0) for x in points)
    by_left, of_right = one_side(left, 2 * moves[0], right)
    by_right, of_left = one_side(right, 2 * moves[1], left)
    return _squared_distances(*points), by_left @ of_right.T + of_left @ by_right.T
