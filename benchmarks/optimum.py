"""Find the best dense and diagonal Gaussians by a method that shares nothing with the library.

Newton's method finds the mode. From the Laplace approximation there, L-BFGS minimises the loss on
the scorer's fixed draws, in coordinates whitened by the latest dense fit.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from benchmarks.guides import Gaussian

# Nats gained by a whole round of L-BFGS, below which the optimum is found.
TOLERANCE = 1e-4
MAX_ROUNDS = 30
ITERATIONS_PER_ROUND = 40


def best_losses(scorer):
    """Return the lowest loss of a dense and of a diagonal Gaussian."""
    with jax.enable_x64(True):
        dense = _descend(scorer, _laplace(scorer), _move_dense)

        def move_diagonal(start, shift, stretch):
            return Gaussian(start.mean + dense.root @ shift, start.root * jnp.exp(stretch))

        conditional_sds = 1 / np.linalg.norm(np.linalg.inv(dense.root), axis=0)
        diagonal = _descend(scorer, Gaussian(dense.mean, conditional_sds), move_diagonal)
    return {"dense": scorer.loss(dense), "diagonal": scorer.loss(diagonal)}


def _laplace(scorer):
    hessian = jax.jit(jax.hessian(scorer.potential))
    mode = minimize(
        jax.jit(jax.value_and_grad(scorer.potential)),
        np.zeros(scorer.dim),
        jac=True,
        hess=hessian,
        method="trust-exact",
    ).x
    # A start narrower than Laplace's keeps the first draws out of any steep tails.
    root = 0.5 * np.linalg.inv(np.linalg.cholesky(hessian(mode))).T
    return Gaussian(mode, Gaussian(mode, root).cholesky())


def _move_dense(start, shift, stretch):
    factor = jnp.tril(stretch, -1) + jnp.diag(jnp.exp(jnp.diag(stretch)))
    return Gaussian(start.mean + start.root @ shift, start.root @ factor)


def _descend(scorer, gaussian, move):
    """Run rounds of L-BFGS on the arguments of `move`, each from where the last one ended."""
    origin, unflatten = ravel_pytree(jax.tree.map(np.zeros_like, gaussian))
    noise = np.vstack([scorer.noise, -scorer.noise])

    @jax.jit
    @jax.value_and_grad
    def objective(step, start):
        mean, root = move(start, *unflatten(step))
        root = jnp.diag(root) if root.ndim == 1 else root
        potentials = jax.vmap(scorer.potential)(mean + noise @ root.T)
        return potentials.mean() - jnp.log(jnp.diag(root)).sum()

    options = {"maxiter": ITERATIONS_PER_ROUND, "ftol": 1e-11}
    for _ in range(MAX_ROUNDS):
        before, _ = objective(origin, gaussian)
        found = minimize(objective, origin, (gaussian,), "L-BFGS-B", jac=True, options=options)
        gaussian = jax.tree.map(np.asarray, move(gaussian, *unflatten(found.x)))
        if before - found.fun < TOLERANCE and np.abs(found.jac).max() < TOLERANCE**0.5:
            return gaussian
    raise RuntimeError("L-BFGS did not converge, so this case has no reference.")
