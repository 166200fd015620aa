"""The steps that a rule proposes, and what the search asks of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core.estimators import Estimate
from numpyro_natgrad.core.rules import Rule, default_move
from numpyro_natgrad.core.search import Search, search
from numpyro_natgrad.geometry.product import Product

# A step is clearly worse if it loses this many nats, plus the second figure for each dimension
# and unit of step size, which allows for the noise in the comparison.
WORSE_NATS = 1.0
WORSE_NATS_PER_DIM = 0.05
# The mean's move is stretched only where it is predicted to gain this many nats.
STRETCH_GAIN = 10.0


@dataclass(frozen=True)
class Proposal:
    q: Product
    estimate: Estimate
    direction: Array  # the mean's Newton direction, in local coordinates
    sizes: Sequence[Array]  # the step size of each block
    local: Sequence[bool]
    rule: Rule | None
    is_automatic: bool

    def at(self, share: Array, clamp: Array) -> Product:
        """The Gaussian after this share of the step."""
        q, estimate = self.q, self.estimate
        is_dense = q.select([not flag for flag in self.local]).is_one_dense
        parts = q.blocks, q.split(estimate.slope), estimate.curvatures, q.split(self.direction)
        blocks = []
        for block, slope, curvature, newton, size, is_local in zip(
            *parts, self.sizes, self.local, strict=True
        ):
            mover = partial(default_move, size=share * size, clamp=clamp)
            moved = block.step(slope, curvature, mover, share * size)
            if is_local or not is_dense:
                moved = moved._replace(mean=block.mean - share * size * block.colour(newton))
            blocks.append(moved)
        return q._replace(blocks=tuple(blocks))

    def search(self, loss_of: Callable[[Product], Array], is_skipped: Array) -> Search:
        q, estimate = self.q, self.estimate
        weights = jnp.broadcast_to(q.spread(q.weights), (q.dim,))
        noise = WORSE_NATS_PER_DIM * (weights * q.spread(self.sizes)).sum()
        rounding = 8 * jnp.finfo(weights.dtype).eps * jnp.abs(estimate.loss)
        return search(
            q,
            self.at,
            loss_of,
            lambda share: estimate.loss + WORSE_NATS * weights.mean() + share * noise + rounding,
            clamp=jnp.array(self.is_automatic),
            may_stretch=self.is_automatic & (estimate.slope @ self.direction / 2 > STRETCH_GAIN),
            is_skipped=is_skipped,
        )
