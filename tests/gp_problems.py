"""Small sparse GP problems."""

import equinox as eqx
import gpjax as gpx
import jax.numpy as jnp
import numpy as np
import paramax

PLAIN = gpx.variational_families.VariationalGaussian
WHITENED = gpx.variational_families.WhitenedVariationalGaussian
DUAL = gpx.variational_families.DualVariationalGaussian

X = np.linspace(-3, 3, 200)[:, None]
NOISE = np.random.default_rng(0).standard_normal((200, 1))
INDUCING = np.linspace(-3, 3, 20)


def dataset(y, x=X):
    return gpx.Dataset(jnp.asarray(x), jnp.asarray(y, float))


def frozen(family, likelihood, variance=1.0, inducing=INDUCING):
    """A family in which only q can move."""
    kernel = gpx.kernels.RBF(variance=variance)
    prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero())
    model = family(paramax.non_trainable(prior * likelihood), jnp.asarray(inducing[:, None]))
    return eqx.tree_at(lambda q: q.inducing_inputs, model, replace_fn=paramax.non_trainable)


def negative_elbo(model, data):
    elbo = gpx.objectives.dual_elbo if isinstance(model, DUAL) else gpx.objectives.elbo
    return -elbo(model, data)


loss_of = eqx.filter_jit(negative_elbo)
