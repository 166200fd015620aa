"""Score a Gaussian by its negative ELBO on fixed draws, in float64 whatever the fit used.

The gap is that loss minus the lowest known for the family: the extra KL divergence from the
posterior, in nats.
"""

import functools
import math

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer.util import constrain_fn, initialize_model, potential_energy
from scipy.linalg import solve_triangular

# The losses in a folder's `reference.json` hold for these draws only.
NUM_PAIRS = 4096
DRAW_SEED = 5
# Enough pairs to tell that a fit is far from passing, at 1/32 of the cost.
ROUGH_PAIRS = 128
# A fit whose rough loss is this many standard errors over a target is not scored in full.
SCREEN = 4.0


def pass_mark(dim):
    """Return the largest gap, in nats, that counts as having found the optimum."""
    return max(0.1, 0.002 * dim)


def entropy(cholesky):
    with np.errstate(divide="ignore"):
        return np.log(np.diag(cholesky)).sum() + len(cholesky) * (1 + math.log(2 * math.pi)) / 2


def screened_loss(scorer, gaussian, target):
    """Return the loss, or only its cheap estimate if that is well over `target`."""
    loss, error = scorer.rough_loss(gaussian)
    return scorer.loss(gaussian) if loss - SCREEN * error <= target else loss


def _in_float64(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        with jax.enable_x64(True):
            return method(*args, **kwargs)

    return wrapper


class Scorer:
    """Losses and moments of Gaussians on one posterior.

    Each row of `noise` is used with both signs, and the rows' second moment is exactly the
    identity, so the loss has no Monte Carlo error where the posterior is Gaussian.
    """

    @_in_float64
    def __init__(self, model, data):
        def latents(key):
            return initialize_model(key, model, model_kwargs=data, validate_grad=False).param_info.z

        def site_values(point):
            return constrain_fn(model, (), data, unflatten(point), return_deterministic=True)

        shapes = jax.eval_shape(latents, jax.random.key(0))
        start, unflatten = ravel_pytree({name: np.zeros(z.shape) for name, z in shapes.items()})
        self.dim = start.size
        self.potential = lambda point: potential_energy(model, (), data, unflatten(point))
        self._potentials = jax.jit(jax.vmap(self.potential))
        self._site_values = jax.jit(jax.vmap(site_values))
        draws = np.random.default_rng(DRAW_SEED).standard_normal((NUM_PAIRS, self.dim))
        spread = np.linalg.cholesky(draws.T @ draws / NUM_PAIRS)
        self.noise = solve_triangular(spread, draws.T, lower=True).T

    def loss(self, gaussian):
        """Return the negative ELBO, or infinity if it is not finite."""
        return self._estimate(gaussian, NUM_PAIRS)[0]

    def rough_loss(self, gaussian):
        """Return a cheap estimate of `loss`, and its standard error."""
        return self._estimate(gaussian, ROUGH_PAIRS)

    @_in_float64
    def moment_errors(self, gaussian, mcmc):
        """Return the worst error of a mean, in MCMC sds, and the range of sd over MCMC sd."""
        offsets = self.noise @ gaussian.cholesky().T
        values = self._site_values(gaussian.mean + np.vstack([offsets, -offsets]))
        draws = np.hstack([np.reshape(values[site], (2 * NUM_PAIRS, -1)) for site in mcmc])
        mean, sd = (np.hstack([mcmc[site][part] for site in mcmc]) for part in ("mean", "sd"))
        ratios = draws.std(axis=0) / sd
        return {
            "mean_in_sds": float(np.max(np.abs(draws.mean(axis=0) - mean) / sd)),
            "sd_ratio": [float(ratios.min()), float(ratios.max())],
        }

    @_in_float64
    @np.errstate(all="ignore")
    def _estimate(self, gaussian, num_pairs):
        if not gaussian.is_finite():
            return math.inf, 0.0
        cholesky, noise = gaussian.cholesky(), self.noise[:num_pairs]
        offsets = noise * gaussian.root if gaussian.root.ndim == 1 else noise @ cholesky.T
        # Blocks of one size compile once and keep memory small.
        blocks = np.split(np.stack([offsets, -offsets], 1), num_pairs // 32)
        potentials = [self._potentials(gaussian.mean + b.reshape(-1, self.dim)) for b in blocks]
        # This control variate cancels most of the noise near the optimum, and sums to zero over
        # all the pairs.
        control = (np.sum(noise**2, axis=1) - self.dim) / 2
        terms = np.concatenate(potentials).reshape(-1, 2).mean(axis=1) - control
        loss = float(terms.mean() - entropy(cholesky))
        if not math.isfinite(loss):
            return math.inf, 0.0
        return loss, float(terms.std() / math.sqrt(num_pairs))
