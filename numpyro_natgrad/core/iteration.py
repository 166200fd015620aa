"""One iteration: the natural step, then the Optax step on the updated q and the same batch."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from numpyro_natgrad.core.default_optimiser import DampedNewton
from numpyro_natgrad.core.dual import Prior, follower
from numpyro_natgrad.core.estimators import Estimator, differentiate
from numpyro_natgrad.core.natural import Batch, NaturalState, NaturalStep
from numpyro_natgrad.core.settling import Settling
from numpyro_natgrad.core.whitening import Whitening
from numpyro_natgrad.geometry import Block
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.trees import all_finite, choose

# A run gives up after this many steps in a row that are skipped,
MAX_MISSES = 50
# or in which rounding alone costs more than the tolerance. A bad start recovers sooner.
MAX_IMPRECISE_STEPS = 300


class Progress(NamedTuple):
    """What the steps so far have done, and what the last one found."""

    steps: Array
    shortened: Array
    skipped: Array
    not_finite: Array  # steps whose loss was not finite even at q's mean
    misses: Array  # skipped in a row
    imprecise: Array  # in a row
    refused: Array  # steps whose scheduled size was outside [0, 1]
    stayed: Array  # dual steps in which some of q could not follow its prior
    step_size: Array
    gap: Array
    optax_gap: Array  # the part of `gap` that is due to the Optax parameters
    rounding_gap: Array  # and to rounding
    is_converged: Array

    @classmethod
    def start(cls) -> "Progress":
        count, zero = jnp.zeros((), int), jnp.zeros(())
        return cls._make([*[count] * 8, zero, zero + jnp.inf, zero, zero, jnp.array(False)])

    @property
    def is_hopeless(self) -> Array:
        return (self.misses >= MAX_MISSES) | (self.imprecise >= MAX_IMPRECISE_STEPS)


class Fit(NamedTuple):
    natural: NaturalState | None
    optim_state: Any
    settling: Settling
    progress: Progress
    whitening: Whitening | None = None


@dataclass(frozen=True)
class Iteration:
    natural: NaturalStep
    optim: Any  # with the methods of a NumPyro optimiser
    schedule: Callable[[Array], Array] | None  # None for the automatic step size
    forward: bool = False
    whitens: bool = False  # whether to measure the Hessian of the other parameters, if they are few
    frozen: tuple[str, ...] = ()  # the other parameters that `optim` never moves, by name

    @property
    def has_gaussians(self) -> bool:
        return bool(self.natural.local)

    @property
    def stops_early(self) -> bool:
        return self.has_gaussians and self.schedule is None

    @property
    def averages_others(self) -> bool:
        """With no Gaussian, the iterates of an optimiser that was given are those of `SVI`."""
        return self.stops_early if self.has_gaussians else isinstance(self.optim, DampedNewton)

    def init(self, blocks: tuple[Block, ...], others: Any) -> Fit:
        natural = self.natural.init(blocks) if blocks else None
        settling = Settling.start(others)
        whitening = Whitening.start(settling.gradient.size) if self.whitens else None
        return Fit(natural, self.optim.init(others), settling, Progress.start(), whitening)

    def fitted(self, fit: Fit) -> tuple[tuple[Block, ...], Any]:
        """The blocks and the other parameters that the user gets."""
        others = self.optim.get_params(fit.optim_state)
        if self.averages_others:
            others = choose(fit.settling.count > 1, fit.settling.params, others)
        return () if fit.natural is None else self.natural.fitted(fit.natural), others

    def restarted(self, fit: Fit) -> Fit:
        """The same fit, with its verdict to be reached afresh."""
        return fit._replace(
            natural=None if fit.natural is None else self.natural.restarted(fit.natural),
            settling=fit.settling._replace(count=jnp.zeros_like(fit.settling.count)),
        )

    def step(
        self, fit: Fit, estimator: Estimator, batch: Batch, prior: Prior | None = None
    ) -> tuple[Fit, Array]:
        """The fit after one iteration, and the loss before it. q follows `prior`, if given."""
        if self.schedule is None or fit.natural is None:
            return self._step(fit, estimator, batch, prior, None)
        # Compiled code cannot raise, so a size outside [0, 1] moves nothing and gives a NaN loss.
        last = fit.progress
        size = jnp.asarray(self.schedule(last.steps), float)
        is_valid = (size >= 0) & (size <= 1)
        stepped = self._step(fit, estimator, batch, prior, jnp.where(is_valid, size, 0))
        progress = last._replace(
            steps=last.steps + 1, refused=last.refused + 1, is_converged=jnp.array(False)
        )
        return choose(is_valid, stepped, (fit._replace(progress=progress), jnp.nan))

    def _step(
        self, fit: Fit, estimator: Estimator, batch: Batch, prior: Prior | None, size: Array | None
    ) -> tuple[Fit, Array]:
        others, last = self.optim.get_params(fit.optim_state), fit.progress
        blocks, fitted_others = self.fitted(fit)
        loss = estimator.quick_loss(batch.take(blocks), fitted_others)
        tolerance = self.natural.tolerance(blocks)
        progress = last._replace(
            steps=last.steps + 1, gap=jnp.zeros(()), is_converged=jnp.array(True)
        )
        natural, is_skipped, max_count = fit.natural, jnp.array(False), jnp.array(jnp.inf)

        lag = jnp.zeros(())
        if natural is not None:
            natural, info = self.natural.step(natural, estimator, batch, others, size)
            blocks, is_skipped, max_count = natural.blocks, info.is_skipped, natural.control.count
            lag = jnp.where(info.is_shortened | is_skipped, 1, 1 - info.step_size)
            progress = progress._replace(
                shortened=last.shortened + info.is_shortened,
                not_finite=last.not_finite + ~info.is_finite_at_mean,
                imprecise=jnp.where(info.rounding_gap > tolerance, last.imprecise + 1, 0),
                step_size=info.step_size,
                gap=info.gap,
                rounding_gap=info.rounding_gap,
                is_converged=info.is_converged,
            )

        if fit.settling.gradient.size:
            count = fit.settling.next_count(max_count, tolerance)
            q = batch.take(blocks)
            if natural is None or prior is None:
                fit, value = self._step_others(fit, estimator, lambda _: q, count, lag)
            else:
                follow = follower(q, prior, others, self.forward)
                fit, value = self._step_others(fit, estimator, lambda x: follow(x)[0], count, lag)
                q, has_stayed = follow(self.optim.get_params(fit.optim_state))
                natural = natural._replace(blocks=batch.put(blocks, q.blocks))
                progress = progress._replace(stayed=last.stayed + has_stayed)
            is_skipped |= jnp.isnan(value)
            # A loss that is scaled down as a whole is still judged in nats.
            unit = jnp.max(jnp.asarray(q.spread(q.weights))) if blocks else jnp.ones(())
            optax_gap = fit.settling.gap / jnp.where((unit > 0) & (unit < 1), unit, 1)
            gap = progress.gap + optax_gap
            progress = progress._replace(
                gap=gap,
                optax_gap=optax_gap,
                is_converged=progress.is_converged & fit.settling.is_known & (gap < tolerance),
            )
            if natural is None:
                loss = loss if self.averages_others else value
                progress = progress._replace(not_finite=last.not_finite + is_skipped)
            else:
                natural = self._in_step_with(natural, count)

        progress = progress._replace(
            skipped=last.skipped + is_skipped,
            misses=jnp.where(is_skipped, last.misses + 1, 0),
            is_converged=progress.is_converged & ~is_skipped,
        )
        progress = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), progress, last)
        return fit._replace(natural=natural, progress=progress), loss

    def _in_step_with(self, natural: NaturalState, count: Array) -> NaturalState:
        """q's average fits that of the Optax parameters, over `count` steps, only if it restarts
        whenever theirs does."""
        shared = tuple(itertools.compress(natural.blocks, self.natural.shared))
        own = natural.control.count
        return natural._replace(
            average=choose(count > 1, natural.average, shared),
            control=natural.control._replace(count=jnp.where(count < own, 0, own)),
        )

    def _step_others(
        self,
        fit: Fit,
        estimator: Estimator,
        q_at: Callable[[Any], Product],
        count: Array,
        lag: Array,
    ) -> tuple[Fit, Array]:
        """The Optax step and the loss before it, which is NaN if the step had to be skipped."""
        others = self.optim.get_params(fit.optim_state)

        def loss(others: Any) -> Array:
            return estimator.loss(q_at(others), others)

        value, gradient = differentiate(loss, self.forward)(others)
        whitening = fit.whitening
        if whitening is not None:
            flat, unravel = ravel_pytree(others)
            quick = differentiate(
                lambda x: estimator.quick_loss(q_at(unravel(x)), unravel(x)), self.forward
            )
            whitening = whitening.after_step(lambda x: quick(x)[1], flat, count)

        if isinstance(self.optim, DampedNewton) and whitening is not None:
            optim_state = self.optim.update(gradient, fit.optim_state, whitening.root, lag)
        elif getattr(self.optim, "minimises", False):
            value, optim_state = self.optim.minimise(loss, fit.optim_state)
        else:
            optim_state = self.optim.update(gradient, fit.optim_state, value=value)
        free = gradient
        if self.frozen:
            free = free | {name: jax.tree.map(jnp.zeros_like, free[name]) for name in self.frozen}
        settling = fit.settling.after_step(others, free, count, whitening, self.has_gaussians)
        is_sound = all_finite((value, gradient, self.optim.get_params(optim_state)))
        optim_state, settling = choose(
            is_sound, (optim_state, settling), (fit.optim_state, fit.settling)
        )
        stepped = fit._replace(optim_state=optim_state, settling=settling, whitening=whitening)
        return stepped, jnp.where(is_sound, value, jnp.nan)
