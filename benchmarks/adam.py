"""NumPyro's SVI with Adam, compiled once for every learning rate."""

import copy

import jax
import jax.numpy as jnp
import optax
from numpyro.infer import SVI, Trace_ELBO
from numpyro.optim import optax_to_numpyro

from benchmarks.guides import GUIDES, read_gaussian

MAX_STEPS = 50_000
# Each setting's first learning rate, and its last as a share of the first.
SETTINGS = {"0.1": (0.1, 1.0), "0.01": (0.01, 1.0), "0.001": (0.001, 1.0), "cosine": (0.1, 0.0)}


def _optimiser(rate, last_share):
    cosine = optax.cosine_decay_schedule(1.0, MAX_STEPS)
    return optax.adam(lambda step: rate * (last_share + (1 - last_share) * cosine(step)))


class Adam:
    """A compiled loop of `SVI.update` that takes any setting and any number of steps."""

    def __init__(self, model, data, family):
        self._guide = GUIDES[family](model)
        svi = SVI(model, self._guide, _optimiser(*SETTINGS["cosine"]), Trace_ELBO())
        self.start = svi.init(jax.random.key(0), **data)
        self._arrays = {name: jnp.asarray(v) for name, v in data.items() if hasattr(v, "shape")}
        self._get_params = jax.jit(svi.get_params)

        @jax.jit
        def loop(state, steps, setting, arrays):
            tuned = copy.copy(svi)
            tuned.optim = optax_to_numpyro(_optimiser(*setting))
            return jax.lax.fori_loop(
                0, steps, lambda _, state: tuned.update(state, **data | arrays)[0], state
            )

        self._loop = loop
        self.advance(self.start, 1, "cosine")

    def advance(self, state, steps, setting):
        return jax.block_until_ready(self._loop(state, steps, SETTINGS[setting], self._arrays))

    def gaussian(self, state):
        return read_gaussian(self._guide, self._get_params(state))
