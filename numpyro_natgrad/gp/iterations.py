"""The iteration of `core`, arranged for a loss that is exact on its batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad.core.estimators import Estimate, Estimator
from numpyro_natgrad.core.iteration import Fit, Iteration, Progress
from numpyro_natgrad.core.natural import Batch
from numpyro_natgrad.core.proposal import WORSE_NATS, WORSE_NATS_PER_DIM, Proposal
from numpyro_natgrad.core.rules import Rule
from numpyro_natgrad.core.search import search
from numpyro_natgrad.geometry import Block
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.gp.estimators import BatchLoss, only_block, predicted_gain
from numpyro_natgrad.trees import all_finite, choose

# The loss has no noise, so rises that recur are a cycle. Each one divides the next one's allowance.
ALLOWANCE_DECAY = 2.0
# A rise of fewer nats than this does not count, so the allowance ends near it.
LEAST_ALLOWANCE = 1e-5
# A sum of many terms is good to about this many roundings.
LOSS_ROUNDINGS = 64
# Backing off shortens the step in every direction for the sake of one. After so many steps of
# that, a step that leaves the cone is clamped instead.
MAX_SHORTENED = 5


class AutomaticIteration(Iteration):
    """Records the iterate's loss: the average's would need kernel matrices of its own."""

    def step(
        self, fit: Fit, estimator: Estimator, batch: Batch, prior: Any = None
    ) -> tuple[Fit, Array]:
        assert fit.natural is not None
        others = self.optim.get_params(fit.optim_state)
        # XLA merges this with the step's own estimate, and drops the loss that goes unused.
        loss = estimator.estimate(batch.take(fit.natural.blocks), others).loss
        return super().step(fit, estimator, batch, prior)[0], loss


class GivenState(NamedTuple):
    blocks: tuple[Block, ...]
    allowance: Array  # the nats that a step may lose
    is_recovering: Array  # from a step that failed


class GivenFit(NamedTuple):
    natural: GivenState
    optim_state: Any
    progress: Progress


class _Outcome(NamedTuple):
    attempts: Array
    blocks: tuple[Block, ...]
    share: Array  # of the step size; 0 if no step was found
    loss: Array
    gradient: Any  # by the hyperparameters


@dataclass(frozen=True)
class GivenIteration:
    """Steps of a given size, with nothing to average or to judge.

    The proposals and their search are the core's. But the rule's step is checked by the Optax
    half's own evaluation, so the check is free, where `Iteration` spends a pass over the batch on
    it. Only if the step is clearly worse does the default rule's search replace it.
    """

    rule: Rule
    optim: Any
    schedule: Callable[[Array], Any]
    is_subsampled: bool
    stops_early = False

    def init(self, blocks: tuple[Block, ...], others: Any) -> GivenFit:
        allowance = jnp.array(WORSE_NATS + WORSE_NATS_PER_DIM * blocks[0].mean.size, float)
        natural = GivenState(blocks, allowance, jnp.array(False))
        return GivenFit(natural, self.optim.init(others), Progress.start())

    def fitted(self, fit: GivenFit) -> tuple[tuple[Block, ...], Any]:
        return fit.natural.blocks, self.optim.get_params(fit.optim_state)

    def step(self, fit: GivenFit, estimator: BatchLoss, batch: Batch) -> tuple[GivenFit, Array]:
        """The fit after one iteration, and the loss before it."""
        state, last = fit.natural, fit.progress
        q, others = batch.take(state.blocks), self.fitted(fit)[1]
        size = jnp.asarray(self.schedule(last.steps), float)
        estimate = estimator.estimate(q, others)
        level = estimate.loss + LOSS_ROUNDINGS * jnp.finfo(size.dtype).eps * jnp.abs(estimate.loss)
        gain = predicted_gain(only_block(q), estimate.slope, *estimate.curvatures)
        is_far = (gain > WORSE_NATS) & (not self.is_subsampled)

        # After a failure, short steps would need hundreds of iterations to make up for it.
        sizes = size, jnp.where(is_far & (size > 0), 1, size)
        outcome = self._search(fit, q, others, estimator, estimate, sizes, level + state.allowance)
        has_risen = outcome.loss > level + LEAST_ALLOWANCE
        allowance = jnp.where(has_risen, state.allowance / ALLOWANCE_DECAY, state.allowance)
        state = GivenState(outcome.blocks, allowance, is_far & (outcome.attempts > 1))

        stepped = self.optim.update(outcome.gradient, fit.optim_state, value=outcome.loss)
        is_sound = all_finite((outcome.loss, outcome.gradient, self.optim.get_params(stepped)))
        progress = last._replace(
            steps=last.steps + 1,
            shortened=last.shortened + (outcome.share < 1),
            skipped=last.skipped + ((outcome.share == 0) | ~is_sound),
            step_size=size,
            gap=gain,
        )
        return GivenFit(state, choose(is_sound, stepped, fit.optim_state), progress), estimate.loss

    def _search(
        self,
        fit: GivenFit,
        q: Product,
        others: Any,
        estimator: BatchLoss,
        estimate: Estimate,
        sizes: tuple[Array, Array],
        worst: Array,
    ) -> _Outcome:
        """Try the rule's step, then the default's. A loop, so that the gradient compiles once."""
        textbook = Proposal(q, estimate, estimate.slope, sizes[:1], [False], self.rule, False)
        rescue = replace(textbook, sizes=sizes[1:], rule=None)
        yes, is_broken = jnp.array(True), ~all_finite((estimate.loss, estimate.slope))
        stretches = (sizes[1] == 1) & (not self.is_subsampled)

        def loss_of(new: Product) -> Array:
            return estimator.quick_loss(new, others)

        def attempt(last: _Outcome) -> _Outcome:
            found = lax.cond(
                last.attempts == 0,
                lambda: textbook.search(loss_of, is_broken),
                lambda: search(q, rescue.at, loss_of, lambda *_: worst, yes, stretches, is_broken),
            )
            share = jnp.where(found.is_accepted, found.share, 0)
            if jax.tree.leaves(others):
                loss, gradient = estimator.hyper_gradient(*found.blocks)
            else:
                loss, gradient = estimator.value(*found.blocks), others
            return _Outcome(last.attempts + 1, found.blocks, share, loss, gradient)

        def is_wanting(last: _Outcome) -> Array:
            may_shorten = (last.share > 0) & (fit.progress.shortened < MAX_SHORTENED)
            return (last.attempts < 2) & ~((last.loss <= worst) & ((last.share == 1) | may_shorten))

        attempts = fit.natural.is_recovering.astype(int)
        start = _Outcome(attempts, q.blocks, jnp.zeros_like(worst), worst, others)
        return lax.while_loop(is_wanting, attempt, start)
