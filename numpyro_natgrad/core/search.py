"""Decide how much of a proposed step to take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.trees import all_finite, choose

MAX_HALVINGS = 50
# Far from the optimum the mean's move is doubled while the loss falls. Without that, an
# exponential link costs one step for each e-fold.
MAX_STRETCH = 512


class Search(NamedTuple):
    blocks: tuple[Any, ...]  # the best so far
    loss: Array
    share: Array  # of the step size
    clamp: Array
    stretch: Array
    is_accepted: Array
    is_done: Array


def search(
    q: Product,
    propose: Callable[[Array, Array], Product],
    loss_of: Callable[[Product], Array],
    worst_loss: Callable[[Product, Array], Array],
    clamp: Array,
    may_stretch: Array,
    is_skipped: Array,
    factor: float = 0.5,
    min_share: Array | float = 0.5**MAX_HALVINGS,
    reach: Array | None = None,
) -> Search:
    """Try `propose(share, clamp)` until its loss is under `worst_loss`, then stretch it.

    A failed step is first clamped, then shrunk by `factor` while its share is above `min_share`.
    No mean moves by more than its `reach`. One loop does all of it, so that the model is
    compiled into it once.
    """

    def attempt(state: Search) -> Search:
        def doubled() -> Product:
            best = q._replace(blocks=state.blocks)
            return best.with_mean(2 * best.mean() - q.mean())

        blocks = lax.cond(
            state.is_accepted,
            lambda: doubled().blocks,
            lambda: propose(state.share, state.clamp).blocks,
        )
        if reach is not None:
            new = q._replace(blocks=blocks)
            blocks = new.with_mean(jnp.clip(new.mean(), q.mean() - reach, q.mean() + reach)).blocks
        loss = lax.cond(
            all_finite(blocks),
            lambda: loss_of(q._replace(blocks=blocks)).astype(state.loss.dtype),
            lambda: jnp.full_like(state.loss, jnp.nan),
        )
        bar = jnp.where(
            state.is_accepted, state.loss, worst_loss(q._replace(blocks=blocks), state.share)
        )
        is_good = (loss < bar) & jnp.isfinite(loss)
        retries = ~is_good & ~state.is_accepted
        share = jnp.where(retries & state.clamp, factor * state.share, state.share)
        stretch = jnp.where(is_good & state.is_accepted, 2 * state.stretch, state.stretch)
        stretches = is_good & may_stretch & (stretch < MAX_STRETCH)
        return Search(
            blocks=choose(is_good, blocks, state.blocks),
            loss=jnp.where(is_good, loss, state.loss),
            share=share,
            clamp=state.clamp | retries,
            stretch=stretch,
            is_accepted=state.is_accepted | is_good,
            is_done=~stretches & ~(retries & (share > min_share)),
        )

    one = jnp.ones((), q.blocks[0].mean.dtype)
    start = Search(q.blocks, one, one, clamp, one, jnp.array(False), is_skipped)
    return lax.while_loop(lambda state: ~state.is_done, attempt, start)
