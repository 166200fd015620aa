"""The steps that a rule proposes, and what the search asks of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.estimators import Estimate
from numpyro_natgrad.core.moves import MAX_PRECISION, default_move
from numpyro_natgrad.core.rules import Rule
from numpyro_natgrad.core.search import MAX_HALVINGS, Search, search
from numpyro_natgrad.geometry import Sites
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.trees import choose

# A step is clearly worse if it loses this many nats, plus the second figure for each dimension
# and unit of step size, which allows for the noise in the comparison.
WORSE_NATS = 1.0
WORSE_NATS_PER_DIM = 0.05
# The mean's move is stretched only where it is predicted to gain this many nats.
STRETCH_GAIN = 10.0
# A step under this size was cut for its noise, and stretching it would only fit the batch.
STRETCH_SIZE = 0.7
# Such a move must also gain this share of what its slope promises. One that leaps far onto a
# plateau, like that of a saturated sigmoid, lowers the loss but never comes back.
KEPT_PROMISE = 0.02
# From few directions, one stiff coordinate's noise can shrink all the others. Group effects that
# are too narrow pull their group's scale down with them, and both regrow very slowly.
MAX_SAMPLED_PRECISION = 5.0
# A random start on unscaled data can saturate a link, where likelihoods round to 0 and wall q in.
# So a q with no finite estimate is tried at 2⁻⁶ to 2⁻²⁴ times its size, near the origin, and stays
# there if that is better than at its own mean.
WITHDRAWAL_POWER = 6
MIN_WITHDRAWAL_SHARE = 0.1


@dataclass(frozen=True)
class Proposal:
    q: Product
    estimate: Estimate
    direction: Array  # the mean's Newton direction, in local coordinates
    sizes: Sequence[Array]  # the step size of each block
    local: Sequence[bool]
    rule: Rule | None
    is_automatic: bool
    is_rescue: Array | bool = False  # whether a given step size has made way for the automatic one
    may_withdraw: Array | bool = False

    @property
    def is_textbook(self) -> bool:
        """Whether the step is just what its rule defines, with no safeguard of ours."""
        return self.rule is not None and not self.is_automatic

    def at(self, share: Array, clamp: Array) -> Product:
        """The Gaussian after this share of the step."""
        q, estimate = self.q, self.estimate
        is_dense = q.select([not flag for flag in self.local]).is_one_dense
        parts = q.blocks, q.split(estimate.slope), estimate.curvatures, q.split(self.direction)
        blocks = []
        for block, slope, curvature, newton, size, is_local in zip(
            *parts, self.sizes, self.local, strict=True
        ):
            is_preconditioned = (is_local or not is_dense) and not self.is_textbook
            is_preconditioned &= not isinstance(block, Sites)
            if self.rule is None:
                mover = partial(default_move, size=share * size, clamp=clamp)
                if is_preconditioned and estimate.hessian_factors is None:
                    mover = partial(mover, clamp=jnp.array(True), most=MAX_SAMPLED_PRECISION)
                # Where the curvature is large, a smaller size alone would not shorten the move.
                moved = block.step(share * slope, curvature, mover, share * size)
            else:
                # The covariance must not pay for a move of the mean that is not taken.
                slope = jnp.zeros_like(slope) if is_preconditioned else slope
                moved = self.rule.step(block, slope, curvature, share * size)
                # Far from the optimum, the loss test would let a variance collapse.
                least = 0 if self.is_textbook else MAX_PRECISION**-0.5
                is_sound = (moved.conditional_sd() > least * block.conditional_sd()).all()
                moved = moved.scaled(jnp.where(is_sound, 1, jnp.nan))
            if is_preconditioned:
                moved = moved._replace(mean=block.mean - share * size * block.colour(newton))
            blocks.append(moved)
        return q._replace(blocks=tuple(blocks))

    def search(self, loss_of: Callable[[Product], Array], is_broken: Array) -> Search:
        """Find how much of the step to take. All blocks and rows take the same share.

        `is_broken` says that the estimate is not finite.
        """
        q, estimate, rule = self.q, self.estimate, self.rule
        if rule is not None and self.is_textbook:
            return search(
                q,
                self.at,
                lambda new: estimate.loss,  # so the model is not evaluated again
                lambda new, share: jnp.array(jnp.inf),
                clamp=jnp.array(True),
                may_stretch=jnp.array(False),
                is_skipped=is_broken,
                factor=rule.factor,
                min_share=rule.factor ** (rule.count + 0.5),
            )
        weights = jnp.broadcast_to(q.spread(q.weights), (q.dim,))
        noise = WORSE_NATS_PER_DIM * (weights * q.spread(self.sizes)).sum()
        rounding = 8 * jnp.finfo(weights.dtype).eps * jnp.abs(estimate.loss)
        # With no clamp, only a step as small as the curvature is large may stay inside the cone.
        tiny = float(jnp.finfo(weights.dtype).tiny)
        is_far = estimate.slope @ self.direction / 2 > STRETCH_GAIN
        is_free = jnp.logical_or(self.is_automatic, self.is_rescue)
        factor, min_share = (0.5, 0.5**MAX_HALVINGS) if rule is None else (rule.factor, tiny)
        sizes = jnp.array(self.sizes)
        gradient = weights * q.push(estimate.slope[None])[0]

        def worst_loss(new: Product, share: Array) -> Array:
            promised = jnp.maximum(gradient @ (q.mean() - new.mean()), 0)
            owed = jnp.where(promised > STRETCH_GAIN * weights.mean(), KEPT_PROMISE * promised, 0)
            worst = estimate.loss + WORSE_NATS * weights.mean() + share * noise + rounding - owed
            return jnp.where(is_broken, jnp.fmin(estimate.loss_at_mean, jnp.inf), worst)

        def propose(share: Array, clamp: Array) -> Product:
            closer = (share / 2) ** WITHDRAWAL_POWER
            withdrawn = [block.scaled(closer) for block in q.with_mean(closer * q.mean()).blocks]
            blocks = choose(is_broken, tuple(withdrawn), self.at(share, clamp).blocks)
            return q._replace(blocks=blocks)

        return search(
            q,
            propose,
            loss_of,
            worst_loss,
            clamp=is_free,
            may_stretch=is_free & is_far & (jnp.where(sizes > 0, sizes, 1).min() > STRETCH_SIZE),
            is_skipped=is_broken & jnp.logical_not(self.may_withdraw),
            factor=factor,
            min_share=jnp.where(is_broken, MIN_WITHDRAWAL_SHARE, min_share),
            reach=None if estimate.reach is None else jnp.where(is_broken, jnp.inf, estimate.reach),
        )
