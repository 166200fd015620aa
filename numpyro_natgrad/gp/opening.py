"""Mend a starting q from which the first step would go wrong."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad.core.natural import RETREAT
from numpyro_natgrad.core.proposal import WORSE_NATS
from numpyro_natgrad.core.rules import Backoff
from numpyro_natgrad.geometry import Dense
from numpyro_natgrad.gp.estimators import BatchLoss, predicted_gain
from numpyro_natgrad.trees import all_finite, choose

# Above this prior variance, quadrature nodes can be further apart than a likelihood is wide.
WIDE_VARIANCE = 100.0


def solved(q: Dense, estimator: BatchLoss) -> tuple[Dense, Array]:
    """q after a full step, and the loss before it.

    A full step on a conjugate model ends in the same place wherever it starts. So taking it twice
    only wins back the digits that a distant start costs.
    """
    loss, slope, curvature = estimator.natural_gradient(q)
    stepped = Backoff().step(q, slope, curvature, jnp.ones(()))
    return choose(all_finite(stepped), stepped, q), loss


def narrowed(q: Dense, estimator: BatchLoss) -> tuple[Dense, Array]:
    """q, narrowed if its gradient is of no use; and the loss before that.

    Where q is very wide, every quadrature node can lie where the likelihood is flat or overflows.
    """
    loss, slope, curvature = estimator.natural_gradient(q)
    gain = predicted_gain(q, slope, curvature)
    is_blind = ~(jnp.isfinite(gain) & (gain > WORSE_NATS))

    def narrow(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        best, least, trial, _ = carry
        trial = trial.scaled(RETREAT)
        value = estimator.value(trial)
        best, least = choose(value < least - WORSE_NATS, (trial, value), (best, least))
        return best, least, trial, trial.sd().max() * estimator.prior.root.max() > RETREAT

    start = q, jnp.where(jnp.isnan(loss), jnp.inf, loss), q, is_blind
    return lax.while_loop(lambda carry: carry[-1], narrow, start)[0], loss
