"""One natural step: estimate, precondition, choose a size, search, average and judge."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core import gap
from numpyro_natgrad.core.control import (
    RESTART_CLOSER,
    Control,
    Descent,
    Tangent,
    local_step_size,
    observe,
)
from numpyro_natgrad.core.estimators import Estimate, Estimator
from numpyro_natgrad.core.newton import Solution
from numpyro_natgrad.core.preconditioner import Preconditioner
from numpyro_natgrad.core.proposal import MAX_SAMPLED_PRECISION, Proposal
from numpyro_natgrad.core.rules import Rule
from numpyro_natgrad.geometry import Block, Sites
from numpyro_natgrad.geometry.product import Product, by_row
from numpyro_natgrad.trees import blend, choose, dot

# No verdict rests on fewer gradients than this.
MIN_AVERAGED = 4
# With this many, the noise shows, and a soft direction may be hiding under it.
FIRST_THOROUGH_SOLVE = 8
# A Gaussian that keeps reaching into a region where the loss is not finite narrows by this factor.
RETREAT = 0.1
# A step of 0.1 takes ten steps to undo each e-fold by which it overshrinks a variance. So where a
# given step would shrink one by this factor, the automatic step takes over, until it has gone so
# many steps without a restart. A large guide that is not dense makes its whole descent that way:
# a group scale that it passes on the way down would take thousands of small steps to regrow.
RESCUE_PRECISION = 1e12
RESCUE_STEPS = 16
# Groups wait while their globals descend by this many nats a step. Otherwise they would take up
# the globals' error, and then cancel each move that corrects it.
WAITING_GAIN = 100.0
# With fewer rows than this for each mean, a step on a minibatch's curvature is unstable.
ROWS_PER_MEAN = 3


class Batch(NamedTuple):
    """For each block, the rows in this batch (None for all) and their weights in the loss."""

    rows: tuple[Array | None, ...]
    weights: tuple[Array | float, ...]

    def take(self, blocks: Sequence[Block]) -> Product:
        taken = (
            block if rows is None else jax.tree.map(lambda x, rows=rows: x[rows], block)
            for block, rows in zip(blocks, self.rows, strict=True)
        )
        return Product(tuple(taken), self.weights)

    def put(self, blocks: Sequence[Block], parts: Sequence[Block]) -> tuple[Block, ...]:
        return tuple(
            part if at is None else jax.tree.map(lambda x, y, at=at: x.at[at].set(y), block, part)
            for block, part, at in zip(blocks, parts, self.rows, strict=True)
        )


class NaturalState(NamedTuple):
    blocks: tuple[Block, ...]  # the iterate
    average: tuple[Block, ...]  # of the blocks that are in every batch
    control: Control
    straying: gap.Straying
    preconditioner: Preconditioner
    descent: Descent
    misses: Array  # steps skipped in a row
    is_rescue: Array
    globals_gain: Array | None  # of a grouped guide: the average of their steps' gains


class NaturalInfo(NamedTuple):
    step_size: Array
    gap: Array
    rounding_gap: Array
    is_converged: Array
    is_shortened: Array
    is_skipped: Array
    is_finite_at_mean: Array


@dataclass(frozen=True)
class NaturalStep:
    """The settings of a fit's natural steps."""

    local: tuple[bool, ...]  # which blocks have only some of their rows in a batch
    is_automatic: bool
    batch_size: int | None  # the rows in a minibatch, where that is known
    rule: Rule | None = None

    @property
    def shared(self) -> tuple[bool, ...]:
        return tuple(not flag for flag in self.local)

    def tolerance(self, blocks: Sequence[Block]) -> float:
        return gap.tolerance(sum(block.mean.size for block in blocks), self.is_automatic)

    def init(self, blocks: tuple[Block, ...]) -> NaturalState:
        q = _unweighted(blocks).select(self.shared)
        zero = jnp.zeros(q.dim)
        shapes = [
            jax.eval_shape(lambda b: b.excess(b.curvature(b.mean[None], b.mean[None], 0.0)), block)
            for block in q.blocks
        ]
        control = Control.start(
            Tangent(zero, zero, jax.tree.map(jnp.zeros_like, tuple(shapes))), self._max_size(q.dim)
        )
        return NaturalState(
            blocks,
            q.blocks,
            control,
            gap.Straying.start(),
            Preconditioner.start(q),
            Descent.start(),
            jnp.array(0),
            jnp.array(False),
            jnp.zeros(()) if isinstance(blocks[-1], Sites) else None,
        )

    def fitted(self, state: NaturalState) -> tuple[Block, ...]:
        """The blocks that the user gets."""
        if not self.is_automatic:
            return state.blocks
        averages = iter(state.average)
        pairs = zip(state.blocks, self.local, strict=True)
        return tuple(block if is_local else next(averages) for block, is_local in pairs)

    def restarted(self, state: NaturalState) -> NaturalState:
        """The fitted blocks, with no memory of how they were reached."""
        zero = jnp.zeros_like(state.control.count)
        control = state.control._replace(count=zero, setbacks=zero)
        return state._replace(blocks=self.fitted(state), control=control)

    def step(
        self,
        state: NaturalState,
        estimator: Estimator,
        batch: Batch,
        others: Any,
        given_size: Array | None,
    ) -> tuple[NaturalState, NaturalInfo]:
        q, tolerance = batch.take(state.blocks), self.tolerance(state.blocks)
        estimate = _without_masked_rows(q, estimator.estimate(q, others))
        q, is_finite = q._replace(blocks=estimate.blocks or q.blocks), estimate.is_finite
        solution, preconditioner = self._solve(state, q, estimate)
        descent = state.descent.checked(estimate.loss)
        control = self._observe(state, q, estimate, solution.direction, descent, given_size)
        control, preconditioner = choose(
            is_finite, (control, preconditioner), (state.control, state.preconditioner)
        )
        rounds = self._rounds(state, q, control)
        size = control.trim * control.step_size
        local_size = local_step_size(control, rounds, tolerance)
        is_rescue = state.is_rescue & (control.count < RESCUE_STEPS)
        if given_size is not None:
            is_rescue |= self._needs_rescue(q, estimate, control, given_size)
            size, local_size = (jnp.where(is_rescue, own, given_size) for own in (size, local_size))

        sizes = [local_size if is_local else size for is_local in self.local]
        if state.globals_gain is not None and self.rule is None:
            gain = control.last.first(q.blocks[0].width).gain()
            waits = (control.count < MIN_AVERAGED) & ~(gain < WAITING_GAIN)
            sizes[1] = jnp.where(waits, 0, sizes[1])
        # One bad batch must not undo a fit that has got going.
        is_stuck = (control.count < 2) | ((state.misses > 1) & estimate.is_finite_at_mean)
        manner = self.local, self.rule, self.is_automatic, is_rescue, is_stuck
        proposal = Proposal(q, estimate, solution.direction, sizes, *manner)
        found = proposal.search(lambda new: estimator.quick_loss(new, others), ~is_finite)
        # One overflow in the tails is bad luck; at the start, or twice running, q is too wide.
        is_too_wide = ~is_finite & estimate.is_finite_at_mean & ~found.is_accepted
        is_too_wide &= (state.misses > 0) | (control.count < 2)
        moved = [block.scaled(jnp.where(is_too_wide, RETREAT, 1)) for block in found.blocks]

        taken = jnp.where(found.is_accepted, found.share * size, 0)
        stepped = choose(is_finite, self._averaged(state, control, moved, taken), state)
        remaining, rounding, is_close = self._judge(stepped, control, moved, local_size, rounds)
        is_thorough = is_close | solution.was_hard | (control.count == FIRST_THOROUGH_SOLVE)
        info = NaturalInfo(
            step_size=size,
            gap=remaining + rounding,
            rounding_gap=rounding,
            is_converged=is_close & solution.is_complete & found.is_accepted & is_finite,
            is_shortened=found.is_accepted & (found.share < 1),
            is_skipped=~found.is_accepted,
            is_finite_at_mean=estimate.is_finite_at_mean,
        )
        gained = jnp.where(found.is_accepted & is_finite, estimate.loss - found.loss, 0)
        return stepped._replace(
            blocks=batch.put(state.blocks, moved),
            control=control.after_search(info.is_shortened & (descent.streak == 0)),
            preconditioner=preconditioner.after_step(
                estimate.slope, solution.direction, found.share, control, is_thorough
            ),
            descent=Descent(found.loss, gained, descent.streak),
            misses=jnp.where(found.is_accepted, 0, state.misses + 1),
            is_rescue=is_rescue,
        ), info

    def _solve(
        self, state: NaturalState, q: Product, estimate: Estimate
    ) -> tuple[Solution, Preconditioner]:
        """The Newton direction of all the means in the batch."""
        # Gains that stay above the dimension are the noise of batches that the caller feeds in.
        is_noisy = (state.control.count > MIN_AVERAGED) & (state.control.mean_gain > q.dim)
        is_noisy |= (state.control.ceiling < 1) | (self.batch_size is not None)
        solution, preconditioner = state.preconditioner.solve_global(
            q, self.shared, estimate, state.control, is_noisy
        )
        if any(self.local):
            local = preconditioner.solve_local(q, self.local, estimate)
            direction = jnp.zeros(q.dim).at[q.coordinates(self.shared)].set(solution.direction)
            direction = direction.at[q.coordinates(self.local)].set(local)
            solution = solution._replace(direction=direction)
        return solution, preconditioner

    def _observe(
        self,
        state: NaturalState,
        q: Product,
        estimate: Estimate,
        direction: Array,
        descent: Descent,
        given_size: Array | None,
    ) -> Control:
        shapes = [b.excess(h) for b, h in zip(q.blocks, estimate.curvatures, strict=True)]
        if isinstance(sites := q.blocks[-1], Sites):
            size = state.control.step_size if given_size is None else given_size
            shapes[-1] = sites.excess(estimate.curvatures[-1], jnp.where(size > 0, size, 1))
        tangent, local_gain = self._tangent(state, q, estimate, direction, shapes)
        negligible = self.tolerance(state.blocks) / RESTART_CLOSER
        max_size = self._max_size(tangent.gradient.size)
        return observe(state.control, tangent, local_gain, descent, q.dim, negligible, max_size)

    def _averaged(
        self, state: NaturalState, control: Control, moved: Sequence[Block], taken: Array
    ) -> NaturalState:
        shared, average = _unweighted(moved).select(self.shared), _unweighted(state.average)
        state = state._replace(
            straying=state.straying.after_step(control, taken, shared, average),
            average=average.averaged(shared, control.weight).blocks,
        )
        if state.globals_gain is None:
            return state
        gain = control.last.first(moved[0].width).gain()
        return state._replace(globals_gain=blend(control.weight, state.globals_gain, gain))

    def _judge(
        self,
        state: NaturalState,
        control: Control,
        moved: Sequence[Block],
        local_size: Array,
        rounds: Array,
    ) -> tuple[Array, Array, Array]:
        """The gap that steps can close, the gap due to rounding, and whether they are small."""
        shared = _unweighted(moved).select(self.shared)
        remaining = gap.gaussian_gap(control, state.straying, shared, self.is_automatic)
        remaining += local_size * control.local_gain / 2
        rounding = gap.rounding_gap(_unweighted(moved))
        dim = sum(block.mean.size for block in state.blocks)
        tolerance = gap.patient_tolerance(dim, self.is_automatic, control)
        is_close = (remaining + rounding < tolerance) & (rounds >= 1)
        is_close &= (control.count >= MIN_AVERAGED) & ~gap.has_outlier(control)
        if state.globals_gain is not None:
            is_close &= gap.are_globals_close(control, state.globals_gain, moved[0].width)
        return remaining, rounding, is_close

    def _max_size(self, dim: int) -> float:
        """A step size of α remembers 1/α batches, which must have more rows than q has means."""
        if self.batch_size is None:
            return 1.0
        return min(1.0, self.batch_size / (ROWS_PER_MEAN * max(dim, 1)))

    def _needs_rescue(self, q: Product, estimate: Estimate, control: Control, size: Array) -> Array:
        largest = jnp.array([h.max() for h in jax.tree.leaves(estimate.curvatures)]).max()
        is_far = size * largest > RESCUE_PRECISION
        if estimate.hessian_factors is None and (len(q.blocks) > 1 or not q.is_one_dense):
            is_far |= (size > 0) & (largest > MAX_SAMPLED_PRECISION) & (control.count == 1)
        return (self.rule is None) & (size < 1) & is_far

    def _tangent(
        self, state: NaturalState, q: Product, estimate: Estimate, direction: Array, shapes: list
    ) -> tuple[Tangent, Array]:
        """The shared blocks' natural gradient, and the gain of all the subsampled rows."""
        part, where = q.select(self.shared), q.coordinates(self.shared)
        tangent = Tangent(
            part.push(estimate.slope[None, where]).reshape(-1),
            part.colour(direction[where]),
            tuple(itertools.compress(shapes, self.shared)),
        )
        local_gain = jnp.zeros(())
        parts = zip(state.blocks, q.split(estimate.slope * direction), shapes, strict=True)
        for block, products, shape in itertools.compress(parts, self.local):
            gain = jnp.abs(products.sum()) / 2 + dot(shape, shape) / 4
            local_gain += gain * len(block.mean) / len(products)
        return tangent, local_gain

    def _rounds(self, state: NaturalState, q: Product, control: Control) -> Array:
        """How often this average has spanned enough batches to visit every row a few times."""
        pairs = list(itertools.compress(zip(state.blocks, q.blocks, strict=True), self.local))
        share = min((len(part.mean) / len(block.mean) for block, part in pairs), default=1.0)
        rows = max((len(block.mean) for block, _ in pairs), default=1)
        return control.count * share / (math.log(rows) + MIN_AVERAGED)


def _unweighted(blocks: Sequence[Block]) -> Product:
    return Product(tuple(blocks), (1.0,) * len(blocks))


def _without_masked_rows(q: Product, estimate: Estimate) -> Estimate:
    """Give rows of no weight the curvature that leaves them as they are."""
    curvatures = []
    for block, weight, curvature in zip(q.blocks, q.weights, estimate.curvatures, strict=True):
        if not isinstance(weight, float):
            nothing = jnp.zeros_like(block.mean[None])
            curvature = jax.tree.map(
                lambda a, b, weight=weight: jnp.where(by_row(weight, a) > 0, a, b),
                curvature,
                block.curvature(nothing, nothing, 1.0),
            )
        curvatures.append(curvature)
    return estimate._replace(curvatures=tuple(curvatures))
