import jax
import jax.numpy as jnp
import numpy as np

from numpyro_natgrad.core.batching import CHUNK_ELEMENTS, footprint, map_in_chunks


def test_the_footprint_looks_inside_compiled_functions():
    @jax.jit
    def energy(x, pair):
        return jnp.sin(x * pair[0]).sum()

    x, pair = jnp.ones(()), (jnp.ones(100), jnp.ones(7))
    assert footprint(energy, x, pair) == (201, True)
    assert footprint(lambda spare, x: energy(x, (pair[0], spare)), pair[1], x) == (0, False)


def test_chunks_change_nothing():
    points = np.random.default_rng(0).standard_normal((11, 3))
    found = map_in_chunks(lambda x: (x.sum(), 2 * x), jnp.asarray(points), CHUNK_ELEMENTS)
    np.testing.assert_allclose(found[0], points.sum(1))
    np.testing.assert_allclose(found[1], 2 * points)
