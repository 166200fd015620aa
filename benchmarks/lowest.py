"""The lowest loss that any method finds, for a posterior with several modes or none.

NatGradSVI from three starts and Adam each propose a Gaussian. Each method's best is then polished
on fresh draws, by steps that share nothing with the library. The result bounds the optimum from
above: a better mode may exist.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpyro.infer import init_to_feasible

from benchmarks.adam import MAX_STEPS, Adam
from benchmarks.guides import GUIDES, Gaussian, read_gaussian
from benchmarks.ours import Settings, run_natgrad
from numpyro_natgrad import NatGradSVI
from numpyro_natgrad.startup import StartError

NATURAL_STEPS = 2000
POLISH_STEPS, POLISH_PAIRS, POLISH_RATE = 2000, 16, 0.01


def lowest_losses(model, data, scorer):
    """Return, for the dense and the diagonal family, the loss that each method reached."""
    losses, frame = {}, None
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
        for family in "dense", "diagonal":
            adam = Adam(model, data, family)
            found = {
                "natural": min(_natural_fits(model, data, family), key=scorer.loss),
                "adam": adam.gaussian(adam.advance(adam.start, MAX_STEPS, "cosine")),
            }
            polish = polisher(scorer, frame)
            found |= {f"{name}, polished": polish(start) for name, start in found.items()}
            losses[family] = {name: scorer.loss(gaussian) for name, gaussian in found.items()}
            frame = found[min(found, key=losses[family].get)].cholesky()
    return losses


def _natural_fits(model, data, family):
    settings = Settings(family, steps=NATURAL_STEPS, time_warm=False)
    try:
        return [fit.gaussian for fit in run_natgrad(model, data, settings).fits]
    except StartError:
        # A likelihood that saturates at a random start is finite at the origin.
        guide = GUIDES[family](model, init_loc_fn=init_to_feasible, init_scale=1e-4)
        svi = NatGradSVI(model, guide)
        result = svi.run(jax.random.key(0), NATURAL_STEPS, progress_bar=False, **data)
        return [read_gaussian(guide, result.params)]


def polisher(scorer, frame):
    """Adam on many draws, in the start's own coordinates. The mean moves in `frame`, if given."""
    optimiser = optax.adam(optax.cosine_decay_schedule(POLISH_RATE, POLISH_STEPS))

    def times(left, right):
        return left * right if right.ndim == 1 else left @ right

    def moved(step, start):
        shift, stretch, shear = step
        factor = jnp.exp(stretch)
        if start.root.ndim == 2:
            factor = jnp.diag(factor) + jnp.tril(shear, -1) / scorer.dim**0.5
        mean = start.mean + (start.root if frame is None else frame) @ shift
        return mean, factor

    def loss(step, start, noise):
        mean, factor = moved(step, start)
        white = times(noise, factor.T)
        offsets = times(white, start.root.T)
        energy = jax.vmap(scorer.potential)(mean + jnp.vstack([offsets, -offsets])).mean()
        # This has mean zero, and cancels most of the noise near the optimum.
        control = (jnp.sum(white**2) / len(white) - jnp.sum(factor**2)) / 2
        return energy - control - step[1].sum()

    @jax.jit
    def polish(start):
        def advance(carry, key):
            step, state = carry
            noise = jax.random.normal(key, (POLISH_PAIRS, scorer.dim))
            change, state = optimiser.update(jax.grad(loss)(step, start, noise), state)
            return (optax.apply_updates(step, change), state), None

        origin = jnp.zeros(scorer.dim), jnp.zeros(scorer.dim), jnp.zeros_like(start.root)
        keys = jax.random.split(jax.random.key(0), POLISH_STEPS)
        (step, _), _ = jax.lax.scan(advance, (origin, optimiser.init(origin)), keys)
        mean, factor = moved(step, start)
        return Gaussian(mean, times(start.root, factor))

    return lambda start: jax.tree.map(np.asarray, polish(start))
