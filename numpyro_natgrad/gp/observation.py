"""An observed site whose likelihood depends on the values of sparse GPs."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from scipy.special import ndtri  # type: ignore[import-untyped]
from scipy.stats import qmc  # type: ignore[import-untyped]

from numpyro_natgrad.gp import chunks

# Gauss-Hermite nodes along each axis, by the number of GP values in a row. The first is GPJax's.
NODES = {1: 20, 2: 10, 3: 6, 4: 4}
# More values than that share this many pairs of Sobol points.
SOBOL_PAIRS = 128


class Values(NamedTuple):
    """A GP at some inputs: independent Gaussians of shape (rows,) or (rows, outputs)."""

    name: str
    mean: Array
    variance: Array
    is_integrated: bool  # whether they are marginals under q, or are given a draw of u

    @property
    def sd(self) -> Array:
        return jnp.sqrt(jnp.maximum(self.variance, jnp.finfo(self.variance.dtype).tiny))


def observe(
    name: str, likelihood: Callable[..., dist.Distribution], *values: Values, obs: Any = None
) -> Any:
    """`numpyro.sample(name, likelihood(*f), obs=obs)`, where each f is one GP at the rows.

    A fit integrates over f. Anywhere else f is drawn, and recorded as `<gp>_at_<name>`.

    :param likelihood: any distribution, as a function of one array for each GP. Each of its rows
        may depend only on the same row of those arrays.
    """
    names = [getattr(f, "name", None) for f in values]
    if not values or not all(isinstance(f, Values) for f in values) or len({*names}) < len(names):
        raise ValueError(
            f"Site '{name}' needs one or more different GPs, each as `gp.sample()(inputs)`."
        )
    arrays = [f.mean if f.is_integrated else _draw(f, name) for f in values]
    if any(f.is_integrated for f in values):
        return numpyro.sample(name, _Expected(likelihood, arrays, values), obs=obs)
    return numpyro.sample(name, likelihood(*arrays), obs=obs)


def _draw(f: Values, site: str) -> Array:
    key = numpyro.prng_key()  # None while an autoguide looks for its starting point
    noise = 0 if key is None else jax.random.normal(key, f.mean.shape)
    return jnp.asarray(numpyro.deterministic(f"{f.name}_at_{site}", f.mean + f.sd * noise))


class _Expected(dist.Distribution):
    """Its `log_prob` is the expected log likelihood, so plates, masks and scales apply to that."""

    pytree_data_fields = ("centre", "arrays", "sds")
    pytree_aux_fields = ("likelihood",)

    def __init__(self, likelihood: Callable, arrays: list[Array], values: tuple[Values, ...]):
        self.likelihood, self.arrays, self.centre = likelihood, arrays, likelihood(*arrays)
        self.sds = [f.sd * f.is_integrated for f in values]
        super().__init__(self.centre.batch_shape, self.centre.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.centre.support

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        ends = np.cumsum([array[0].size for array in self.arrays])
        nodes, weights = _rule(int(ends[-1]))

        def at(node: Array) -> Array:
            parts = zip(self.arrays, self.sds, jnp.split(node, ends[:-1]), strict=True)
            return self.likelihood(*(mean + sd * e for mean, sd, e in parts)).log_prob(value)

        if len(nodes) * sum(array.size for array in self.arrays) <= chunks.CHUNK_ENTRIES:
            return jnp.tensordot(weights, jax.vmap(at)(jnp.asarray(nodes)), 1)

        # One node at a time, and again for the gradient, or memory would be nodes times rows.
        def add(total: Array, term: tuple[Array, Array]) -> tuple[Array, None]:
            return total + term[0] * jax.checkpoint(at, prevent_cse=False)(term[1]), None

        zero = jnp.zeros(jax.eval_shape(at, nodes[0]).shape)
        return jax.lax.scan(add, zero, (jnp.asarray(weights), jnp.asarray(nodes)))[0]


@functools.cache
def _rule(dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for the standard normal, exact for cubics at least."""
    if dim in NODES:
        nodes, weights = np.polynomial.hermite_e.hermegauss(NODES[dim])
        index = np.array(list(itertools.product(range(len(nodes)), repeat=dim)))
        return nodes[index], (weights / weights.sum())[index].prod(1)
    pairs = max(SOBOL_PAIRS, 2 ** (2 * dim).bit_length())
    half = ndtri(qmc.Sobol(dim, seed=0).random(pairs))
    half = np.linalg.solve(np.linalg.cholesky(half.T @ half / pairs), half.T).T
    return np.concatenate([half, -half]), np.full(2 * pairs, 0.5 / pairs)
