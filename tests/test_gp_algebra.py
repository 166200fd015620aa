"""The GP path's own orders of evaluation, against GPJax, NumPy and JAX's derivatives."""

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from gpjax import kernels

from numpyro_natgrad.geometry import Dense
from numpyro_natgrad.gp import moments, tangents, triangular
from numpyro_natgrad.gp.projection import Inducing

RNG = np.random.default_rng(0)
LOWER = np.tril(RNG.standard_normal((2, 7, 7)), -1) / 3 + np.eye(7)
KERNELS = {
    "columns": lambda: kernels.RBF(active_dims=[2, 0], lengthscale=jnp.array([0.7, 2.0])),
    "frozen": lambda: kernels.Matern32(lengthscale=paramax.non_trainable(jnp.array(0.8))),
    "combined": lambda: kernels.Matern52() * kernels.Periodic() + kernels.RationalQuadratic(),
    "rough": lambda: kernels.Matern12(),
    "white": lambda: kernels.RBF() + kernels.White(),
}


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-8), ours, theirs)


@pytest.mark.parametrize("name", KERNELS)
def test_covariances_and_their_gradients_are_gpjaxs(name, monkeypatch):
    monkeypatch.setattr(moments, "STRIP_ELEMENTS", 50)
    # Far from the origin, with inducing inputs on the rows and a hair from them.
    x = 1e4 + np.random.default_rng(1).standard_normal((8, 3))
    z = jnp.asarray(np.r_[x[:2], x[2:4] + 1e-11, x[4:5] + 0.3])
    weights = np.random.default_rng(2).standard_normal((5, 13))

    def ours(kernel, z):
        prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero())
        return moments.inducing_moments(prior, z)[1], moments.row_moments(prior, z, x).cross

    def theirs(kernel, z):
        return kernel.gram(z).as_matrix() + 1e-6 * np.eye(5), kernel.cross_covariance(z, x)

    def derivatives(fn):
        total = eqx.filter_value_and_grad(lambda args: (weights * jnp.hstack(fn(*args))).sum())
        return eqx.filter_jit(total)((KERNELS[name](), z))

    assert_close(derivatives(ours), derivatives(theirs))


def test_products_in_halves(monkeypatch):
    monkeypatch.setattr(triangular, "MAX_WHOLE", 2)
    right, weights = np.sin(np.arange(35.0)).reshape(7, 5), np.arange(5.0) - 1

    @jax.jit
    def ours(lower, right):
        return (
            triangular.inverse_transpose(lower[0]),
            triangular.transpose_times(lower, right, is_lower=True),
            triangular.transpose_times(lower.mT, right, is_lower=False),
            triangular.weighted_gram(right, weights),
        )

    theirs = np.linalg.inv(LOWER[0]).T, LOWER.mT @ right, LOWER @ right, right * weights @ right.T
    assert_close(ours(LOWER, right), theirs)


def test_following_a_prior_keeps_the_sites_in_value_and_derivative():
    q = Dense(np.cos(np.arange(14.0)).reshape(2, 7), LOWER / 3)
    old, ramp = Inducing(np.zeros(7), LOWER[0]), np.linspace(0, 1, 7)

    def prior_at(t):
        return t * ramp, LOWER[0] @ LOWER[0].T + t * np.outer(ramp, ramp) + t**2 * np.eye(7)

    def ours(t):
        mean, gram = prior_at(t)
        new = Inducing(mean, jnp.linalg.cholesky(gram)).inverted()
        return tuple(tangents.followed(q, old, tangents.Factored(mean, gram, new)))

    def theirs(t):
        mean, gram = prior_at(t)
        precision = jnp.linalg.inv(old.root @ q.root @ (old.root @ q.root).mT)
        shift = precision @ old.root @ q.mean[..., None] + jnp.linalg.solve(gram, mean)[:, None]
        covariance = jnp.linalg.inv(
            precision + jnp.linalg.inv(gram) - jnp.linalg.inv(prior_at(0.0)[1])
        )
        whiten = jnp.linalg.inv(jnp.linalg.cholesky(gram))
        root = whiten @ jnp.linalg.cholesky(covariance)
        return ((covariance @ shift)[..., 0] - mean) @ whiten.T, root

    both = jax.jit(lambda t: [jax.jvp(fn, (t,), (1.0,)) for fn in (ours, theirs)])
    for t in 0.0, 0.3:
        assert_close(*both(t))
