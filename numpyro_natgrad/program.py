"""The compiled functions of one model and guide on data of one shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from numpyro.infer import ELBO
from numpyro.primitives import Messenger

from numpyro_natgrad.compiling import RUN_OFTEN, RUN_ONCE, Jitted
from numpyro_natgrad.core.batching import footprint
from numpyro_natgrad.core.default_optimiser import for_many_parameters
from numpyro_natgrad.core.integrated import Carried
from numpyro_natgrad.core.iteration import Iteration
from numpyro_natgrad.core.loop import HISTORY_SHAPE, Pace, recorded, take_steps
from numpyro_natgrad.core.natural import NaturalStep
from numpyro_natgrad.core.rules import Rule
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.objective import EXPECTATIONS, Objective, StepObjective
from numpyro_natgrad.optimisers import (
    Schedule,
    as_numpyro_optimiser,
    frozen_parameters,
    optimiser_for,
)
from numpyro_natgrad.reading import Binding, Following, find_following, read_guide
from numpyro_natgrad.sharding import has_rows, joined, over_draws, replicated
from numpyro_natgrad.startup import Inputs, StartError, initial_values
from numpyro_natgrad.startup.initial import strongly_typed
from numpyro_natgrad.startup.site_checks import FindMaskedLatents, Site, is_latent, unvalidated
from numpyro_natgrad.state import NatGradState, Roles
from numpyro_natgrad.subsampling import Anchor, FindPlates, Plate
from numpyro_natgrad.trees import all_finite, choose

# The anchor moves to the average when that spans this many steps, or twice, or four times as many.
FIRST_ANCHOR = 8


@dataclass(frozen=True)
class Settings:
    """What `NatGradSVI` was constructed with."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    optim: Any  # None for the default
    loss: Any
    schedule: Schedule | None
    max_step_size: float
    rule: Rule | None
    is_dual: bool
    mesh: Mesh | None


class _Survey(NamedTuple):
    """What one trace of the model and the guide shows. Arrays are shapes."""

    params: dict[str, Any]
    mutable: Any
    plates: tuple[Plate, ...]
    has_masked: bool


class Program:
    """Its functions take the state and the inputs as `sharding` lays them out."""

    def __init__(self, settings: Settings, inputs: Inputs) -> None:
        self.settings = settings
        params, mutable, self.plates, self.has_masked = self._survey(inputs)
        frozen = frozen_parameters(settings.optim, params)
        self.binding = self._read_guide(params, inputs, frozen)
        self._refuse_what_cannot_work(mutable)
        following = self._find_following(params, inputs) if settings.is_dual else None
        self.roles = Roles(self.binding.natural, tuple(self.binding.reasons.items()), following)

        optim, self.carries = self._choose_optimiser()
        self.iteration = self._build_iteration(optim, params, frozen)
        # Mutable state, such as a running mean, settles at a pace of its own.
        self.stops_early = self.iteration.stops_early and mutable is None
        self.has_anchor = mutable is None and self._can_anchor(params, inputs)

        self.pace = Pace()
        self.init = self._compiled(self._init, RUN_ONCE)
        self.resumed = self._compiled(self._resumed, RUN_ONCE)
        self.is_finite_at_mean = self._compiled(self._is_finite_at_mean, RUN_ONCE)
        self.evaluate = self._compiled(self._evaluate, RUN_OFTEN)
        self.update = self._compiled(self._update, RUN_OFTEN, "forward")
        self.advance = self._compiled(self._advance, RUN_OFTEN, "capacity", "forward")

    def _compiled(self, fn: Callable[..., Any], level: int, *static: str) -> Jitted:
        @wraps(fn)
        def on_mesh(*args: Any, **kwargs: Any) -> Any:
            return replicated(fn(*joined(args), **kwargs), self.settings.mesh)

        return Jitted(on_mesh, level, static)

    def _survey(self, inputs: Inputs) -> _Survey:
        finder, masks = FindPlates(), FindMaskedLatents()

        def start(inputs: Inputs) -> tuple[Any, Any]:
            with finder, masks:
                found = self._start(jax.random.key(0), inputs, None)
            return found.params, found.mutable_state

        params, mutable = jax.eval_shape(start, inputs)
        return _Survey(params, mutable, tuple(finder.plates.values()), masks.found)

    def _read_guide(self, params: Mapping[str, Any], inputs: Inputs, frozen: list[str]) -> Binding:
        # An optimiser that moves nothing singles nothing out.
        singled_out = frozen if len(frozen) < len(params) else []
        excluded = {name: f"optim freezes {name!r}" for name in singled_out}
        guide = self.settings.guide
        return read_guide(guide, params, inputs.args, inputs.kwargs, excluded=excluded)

    def _choose_optimiser(self) -> tuple[Any, bool]:
        """The optimiser, or None for the default, and whether integrated blocks follow it.

        A GP's hyperparameters are far stiffer at a fixed q(v) than where q gives way, which throws
        the default Newton steps off. So q follows them, or else they take Adam's steps.
        """
        optim, terms = self.settings.optim, [term for _, term in self.binding.terms.values()]
        if optim is None and any(term.is_learnt and term.obstacle for term in terms):
            optim = as_numpyro_optimiser(for_many_parameters())
        may_follow = self.settings.is_dual or optim is None
        return optim, may_follow and any(not term.obstacle for term in terms)

    def _build_iteration(
        self, optim: Any, params: Mapping[str, Any], frozen: list[str]
    ) -> Iteration:
        settings, binding = self.settings, self.binding
        is_automatic = settings.schedule is None and bool(binding.natural)
        batch_size = min((plate.batch for plate in self.plates), default=None)
        return Iteration(
            NaturalStep(binding.local, is_automatic, batch_size, settings.rule),
            optimiser_for(optim, params, binding.natural),
            settings.schedule,
            # For a given optimiser the Hessian only judges the fit, and a GP's costs eight steps.
            whitens=settings.optim is None or not binding.terms,
            frozen=tuple(name for name in frozen if name in binding.reasons),
        )

    def _can_anchor(self, params: Mapping[str, Any], inputs: Inputs) -> bool:
        return (
            self.iteration.natural.is_automatic
            and len(self.plates) == 1
            and not any(self.binding.local)
            and not self.binding.is_grouped  # its energy changes with the sites
            and type(self.settings.loss) in EXPECTATIONS
            and not self._has_other_randomness(params, inputs)
        )

    def _start(self, key: Array, inputs: Inputs, init_params: Any) -> Any:
        model, guide, loss = self.settings.model, self.settings.guide, self.settings.loss
        return initial_values(model, guide, loss, key, inputs.args, inputs.kwargs, init_params)

    def _refuse_what_cannot_work(self, mutable: Any) -> None:
        loss = self.settings.loss
        if not getattr(loss, "sum_sites", True):
            raise StartError("The loss must be one number: leave out sum_sites=False.")
        if (self.binding.terms or self.binding.is_grouped) and type(loss) not in EXPECTATIONS:
            what = "A SparseGP" if self.binding.terms else "AutoHierarchicalNormal"
            raise StartError(f"{what} needs an ordinary ELBO, not {type(loss).__name__}.")
        keeps_state = type(loss).loss_with_mutable_state is not ELBO.loss_with_mutable_state
        if mutable is not None and not (keeps_state and loss.num_particles == 1):
            raise StartError(
                f"The mutable sites {sorted(mutable)} need Trace_ELBO or TraceMeanField_ELBO with "
                f"one particle, not {type(loss).__name__} with {loss.num_particles}."
            )

    def _has_other_randomness(self, params: Mapping[str, Any], inputs: Inputs) -> bool:
        """Whether anything is drawn besides the Gaussian sites and the rows, as in dropout.

        Such noise belongs to a place in the batch and not to a row, so an anchor would be biased.
        """

        def energy(key: Array, fixed: tuple[Any, Inputs]) -> Array:
            objective, blocks = self._objective(fixed[1]), self.binding.read(fixed[0])
            others = {n: to.inv(fixed[0][n]) for n, to in objective.transforms.items()}
            rows = {plate.name: jnp.arange(plate.batch) for plate in self.plates}
            return objective.anchor_energy(key, blocks, (Product(blocks, ()).mean(), others), rows)

        return footprint(energy, jax.random.key(0), (params, inputs))[1]

    def _find_following(self, params: Mapping[str, Any], inputs: Inputs) -> Following:
        if not self.binding.natural:
            return Following((), (), ())
        model, guide = self.settings.model, self.settings.guide
        return find_following(model, guide, self.binding, self.plates, params, inputs)

    def _objective(self, inputs: Inputs, forward: bool = False) -> Objective:
        settings, model = self.settings, self.settings.model
        if settings.mesh is not None and not has_rows(inputs, settings.mesh):
            model = _MapDraws(model, over_draws(settings.mesh))
        objective = Objective(
            model,
            unvalidated(settings.guide),
            settings.loss,
            self.binding,
            self.plates,
            inputs,
            settings.max_step_size,
            forward,
            self.has_masked,
        )
        _ = objective.transforms
        return objective

    def _init(self, key: Array, inputs: Inputs, init_params: Mapping | None) -> NatGradState:
        start = self._start(key, inputs, init_params)
        blocks = self.binding.read(start.params)
        others = {n: start.transforms[n].inv(start.params[n]) for n in self.binding.reasons}
        fit = self.iteration.init(blocks, others)
        anchor = Anchor.unset((Product(blocks, ()).mean(), others)) if self.has_anchor else None
        state = NatGradState(
            start.params,
            fit,
            start.mutable_state,
            start.rng_key,
            anchor,
            self.roles,
            jnp.zeros(HISTORY_SHAPE),
        )
        return jax.tree.map(strongly_typed, state)

    def _resumed(self, state: NatGradState, afresh: Array) -> NatGradState:
        """The state as a new run takes it over, maybe on other data."""
        progress = state.fit.progress
        fit = choose(afresh, self.iteration.restarted(state.fit), state.fit)
        zero, no = jnp.zeros_like(progress.misses), jnp.zeros_like(progress.is_converged)
        progress = progress._replace(is_converged=no, not_finite=zero, misses=zero, imprecise=zero)
        anchor = state.anchor and state.anchor._replace(is_current=no)
        return state._replace(fit=fit._replace(progress=progress), anchor=anchor)

    def _for_step(
        self, objective: Objective, state: NatGradState, anchor: Anchor | None = None
    ) -> tuple[Array, StepObjective]:
        next_key, key = jax.random.split(state.rng_key)
        blocks = () if state.fit.natural is None else state.fit.natural.blocks
        others = self.iteration.optim.get_params(state.fit.optim_state)
        return next_key, objective.for_step(key, blocks, others, state.mutable_state, anchor)

    def _step(
        self, objective: Objective, state: NatGradState, anchor: Anchor | None = None
    ) -> tuple[NatGradState, Array]:
        next_key, step = self._for_step(objective, state, anchor)
        iteration = replace(self.iteration, forward=objective.forward)
        prior = step.prior(self.roles.following)
        estimator = Carried(step.estimator, step.carry) if self.carries else step.estimator
        fit, loss = iteration.step(state.fit, estimator, step.batch, prior)
        if self.carries and fit.natural is not None:
            blocks = step.carry(fit.natural.blocks, iteration.optim.get_params(fit.optim_state))
            fit = fit._replace(natural=fit.natural._replace(blocks=blocks))
            if iteration.stops_early:  # the average belongs to its own parameters already
                loss = self._fitted_loss(step, state)
        mutable = step.next_mutable()
        mutable = choose(all_finite(mutable), mutable, state.mutable_state)
        return state._replace(fit=fit, mutable_state=mutable, rng_key=next_key), loss

    def _anchored_step(
        self, objective: Objective, state: NatGradState
    ) -> tuple[NatGradState, Array]:
        """Only `run` anchors its batches, since only there the data stay the same."""
        anchor, natural = state.anchor, state.fit.natural
        if anchor is None or natural is None:
            return self._step(objective, state)
        count = natural.control.count.astype(int)
        moves = (count >= FIRST_ANCHOR) & (count & (count - 1) == 0) & (natural.misses == 0)
        blocks, others = self.iteration.fitted(state.fit)
        point = choose(moves, (Product(blocks, ()).mean(), others), anchor.point)
        energy = partial(objective.anchor_energy, state.rng_key, natural.blocks)
        anchor = jax.lax.cond(
            moves | (anchor.is_set & ~anchor.is_current),
            lambda: Anchor.at(point, energy, self.plates[0], objective.forward),
            lambda: anchor,
        )
        return self._step(objective, state._replace(anchor=anchor), anchor)

    def _with_params(self, objective: Objective, state: NatGradState) -> NatGradState:
        return state._replace(params=objective.params(*self.iteration.fitted(state.fit)))

    def _update(
        self, state: NatGradState, inputs: Inputs, forward: bool
    ) -> tuple[NatGradState, Array]:
        objective = self._objective(inputs, forward)
        state, loss = self._step(objective, state)
        return jax.tree.map(strongly_typed, self._with_params(objective, state)), loss

    def _evaluate(self, state: NatGradState, inputs: Inputs) -> Array:
        return self._fitted_loss(self._for_step(self._objective(inputs), state)[1], state)

    def _fitted_loss(self, step: StepObjective, state: NatGradState) -> Array:
        blocks, others = self.iteration.fitted(state.fit)
        return step.estimator.quick_loss(step.batch.take(blocks), others)

    def _is_finite_at_mean(self, state: NatGradState, inputs: Inputs) -> Array:
        step = self._for_step(self._objective(inputs), state)[1]
        return jnp.isfinite(step.loss_at_mean())

    def _advance(
        self, state: NatGradState, inputs: Inputs, steps: Array, capacity: int, forward: bool
    ) -> tuple[NatGradState, Array]:
        """Take up to `steps` steps, and return `capacity` losses, padded with the last."""
        objective = self._objective(inputs, forward)

        def is_over(state: NatGradState) -> Array:
            progress = state.fit.progress
            return self.stops_early & (progress.is_converged | progress.is_hopeless)

        def step(state: NatGradState) -> tuple[NatGradState, Array]:
            state, loss = self._anchored_step(objective, state)
            return state._replace(history=recorded(state.history, state.fit.progress, loss)), loss

        state, losses = take_steps(step, is_over, state, steps, capacity)
        return self._with_params(objective, state), losses


class _MapDraws(Messenger):
    """Applies a function to each continuous latent value, before the model computes with it."""

    def __init__(self, fn: Callable[..., Any], apply: Callable[[Array], Array]) -> None:
        super().__init__(fn)
        self.apply = apply

    def postprocess_message(self, site: Site) -> None:
        if is_latent(site) and not site["fn"].support.is_discrete:
            site["value"] = self.apply(site["value"])
