"""A NumPyro model, guide and loss on given data, as the estimators that an iteration needs."""

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers, infer

from numpyro_natgrad.core.cubature import Probes, count_directions, draw_probes
from numpyro_natgrad.core.dual import Energy, Prior
from numpyro_natgrad.core.estimators import Cubature, Estimate, Estimator, Sampled
from numpyro_natgrad.core.grouped import Grouped
from numpyro_natgrad.core.integrated import Integrated
from numpyro_natgrad.core.natural import Batch
from numpyro_natgrad.core.staging import staged
from numpyro_natgrad.geometry import Block
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.reading import Binding, Following
from numpyro_natgrad.reading.pinning import Pin, layers
from numpyro_natgrad.reading.priors import Call, prior_energy
from numpyro_natgrad.reading.terms import Integrate
from numpyro_natgrad.startup import Inputs, initial_values
from numpyro_natgrad.subsampling import Anchor, Plate, WithRows

# These are expectations over single draws of the guide, which is what the cubature integrates.
# A subclass may be anything else.
EXPECTATIONS = (
    infer.Trace_ELBO,
    infer.TraceMeanField_ELBO,
    infer.TraceGraph_ELBO,
    infer.TraceEnum_ELBO,
)
# Any other loss is sampled this many times a step.
LOSS_SAMPLES = 64

Rows = Mapping[str, Array]


@dataclass(frozen=True)
class Objective:
    """Lives for one trace: `inputs` and what is derived from them are tracers."""

    model: Callable[..., Any]
    guide: Callable[..., Any]
    loss: Any
    binding: Binding
    plates: tuple[Plate, ...]
    inputs: Inputs
    step_size: float  # the largest that will be taken
    forward: bool
    has_masked: bool = False  # whether the model masks a latent site

    @cached_property
    def transforms(self) -> dict[str, Any]:
        """Each Optax parameter's map from the reals. Use it before entering any inner trace."""
        if not self.binding.reasons:
            return {}
        call = self.inputs.args, self.inputs.kwargs
        start = initial_values(self.model, self.guide, self.loss, jax.random.key(0), *call)
        return {name: start.transforms[name] for name in self.binding.reasons}

    @property
    def elbo(self) -> Any:
        """The loss, or a stand-in for it, that can be evaluated at pinned draws."""
        can_pin = type(self.loss) in EXPECTATIONS or self.loss.can_infer_discrete
        return self.loss if can_pin else infer.Trace_ELBO()

    def params(self, blocks: tuple[Block, ...], others: Mapping[str, Any]) -> dict[str, Any]:
        constrained = {name: self.transforms[name](value) for name, value in others.items()}
        return constrained | self.binding.write(blocks)

    def for_step(
        self,
        key: Array,
        blocks: tuple[Block, ...],
        others: Any,
        mutable: Any,
        anchor: Anchor | None,
    ) -> "StepObjective":
        # With no Gaussian site the loss draws its own rows, as under `SVI`.
        rows = {plate.name: plate.draw(key) for plate in self.plates if blocks}
        return StepObjective(self, key, rows, blocks, others, mutable, anchor)

    def evaluate(
        self,
        loss: Any,
        key: Array,
        params: dict,
        mutable: Any,
        rows: Rows,
        draws: Any = None,
        blocks: Sequence[Block] = (),
    ) -> tuple[Array, Any]:
        """The loss and the new mutable state, with the Gaussian sites pinned to any `draws`.

        Given `blocks`, the model integrates over those that it can, centred on their draws.
        """
        model, guide = self.model, self.guide
        if blocks and (terms := self.binding.terms):
            model = Integrate(model, {name: blocks[i] for i, (name, _) in terms.items()})
        if draws is not None:
            guide = self.binding.pin(guide, draws)
        if rows:
            model, guide = WithRows(model, rows), WithRows(guide, rows)
        args, kwargs = self.inputs.args, self.inputs.kwargs
        if type(loss) is infer.Trace_ELBO:
            # It would add up its sites in an order that changes from one process to the next.
            # Processes on one mesh would then compile different programs, and wait for ever.
            loss = copy.copy(loss)
            loss.sum_sites = False
        if jax.tree.leaves(mutable):
            params = params | jax.lax.stop_gradient(mutable)
            result = loss.loss_with_mutable_state(key, params, model, guide, *args, **kwargs)
            terms, mutable = result["loss"], result["mutable_state"]
        else:
            terms, mutable = loss.loss(key, params, model, guide, *args, **kwargs), None
        return sum(jax.tree.leaves(terms), jnp.zeros(())), mutable

    def anchor_energy(self, key: Array, blocks: tuple[Block, ...], point: Any, rows: Rows) -> Array:
        """The energy of (draw, others)."""
        draws = Product(blocks, ()).split(point[0])
        params = self.params(blocks, point[1])
        # q's spread changes while the anchor stays, so integrated blocks have none here.
        points = [jax.tree.map(jnp.zeros_like, b) for b in blocks] if self.binding.terms else ()
        return self.evaluate(self.loss, key, params, None, rows, draws, points)[0]


@dataclass(frozen=True)
class StepObjective:
    """The objective on one step's batch and random numbers."""

    objective: Objective
    key: Array
    rows: Rows
    blocks: tuple[Block, ...]  # at full size
    others: Any
    mutable: Any
    anchor: Anchor | None

    @cached_property
    def batch(self) -> Batch:
        objective = self.objective
        guide = handlers.seed(WithRows(objective.guide, self.rows), self.key)
        params = objective.params(self.blocks, self.others)
        rows = objective.binding.batch(
            guide, params, objective.inputs.args, objective.inputs.kwargs
        )
        return Batch(tuple(part.index for part in rows), tuple(part.weight for part in rows))

    @cached_property
    def estimator(self) -> Estimator:
        objective, loss = self.objective, self.objective.loss
        if not self.blocks:
            return _Plain(partial(self._sample, self.key))
        q = self.batch.take(self.blocks)
        correction = None
        if self.anchor is not None:
            row_energy = partial(objective.anchor_energy, self.key, self.blocks)
            correction = self.anchor.correction(row_energy, self.rows, objective.forward)

        def energy(draw: Array, context: tuple[Any, Any], draws: Any = None) -> Array:
            value = self._evaluate(objective.elbo, self.key, context, draws or q.split(draw))[0]
            return value if correction is None else value + correction((draw, context[1]))

        if objective.binding.is_grouped:
            return self._grouped(q)
        if objective.binding.terms:
            return self._integrated(q, energy)
        # `jit` keeps the trace, so that the model's Python code runs once however often it is used.
        traced = jax.jit(energy, inline=True)
        cubature = Cubature(traced, self._probes(q), objective.forward, objective.has_masked)
        if type(loss) in EXPECTATIONS:
            return cubature
        keys = jax.random.split(self.key, LOSS_SAMPLES)
        return Sampled(jax.jit(self._sample, inline=True), keys, cubature)

    def prior(self, following: Following | None) -> Prior | None:
        """What q follows on this batch. Rows outside the batch have no prior here, and stay."""
        if following is None or not following.blocks:
            return None
        integrated = dict(self.objective.binding.terms.values())
        names = [name for name in following.sites if name not in integrated]
        return Prior(following.blocks, partial(self._prior_energy, names))

    def carry(self, blocks: tuple[Block, ...], others: Any) -> tuple[Block, ...]:
        """The blocks after the integrated ones have followed their priors to new parameters."""
        if self._is_current(others):
            return blocks
        objective = self.objective
        params = [objective.params(self.blocks, x) for x in (self.others, others)]
        terms = {i: term for i, (_, term) in objective.binding.terms.items() if not term.obstacle}
        return tuple(terms[i].carry(b, *params) if i in terms else b for i, b in enumerate(blocks))

    def next_mutable(self) -> Any:
        """The mutable state that one draw of the guide leaves, as under `SVI`."""
        if not jax.tree.leaves(self.mutable):
            return self.mutable
        context = self.batch.take(self.blocks).blocks, self.others
        return self._evaluate(self.objective.loss, self.key, context)[1]

    def loss_at_mean(self) -> Array:
        q = self.batch.take(self.blocks)
        elbo, draws = self.objective.elbo, q.split(q.mean())
        return self._evaluate(elbo, self.key, (q.blocks, self.others), draws)[0] - q.entropy()

    def _probes(self, q: Product) -> Probes:
        count = count_directions(q.dim, q.width, self.objective.step_size)
        return draw_probes(jax.random.fold_in(self.key, 0), q.dim, count)

    def _integrated(self, q: Product, energy: Callable[..., Array]) -> Integrated:
        objective = self.objective
        flags = tuple(i in objective.binding.terms for i in range(len(q.blocks)))
        rest = q.select([not flag for flag in flags])
        # The draws stay apart, so that a kernel matrix is not rebuilt for a draw that it ignores.
        prepare, finish = staged(
            lambda others, point: energy(q.join(point[0]), (point[1], others), point[0]),
            self.others,
            (q.split(q.mean()), q.blocks),
        )
        current = prepare(self.others)

        def energy_at(others: Any) -> Callable[[Any], Array]:
            return partial(finish, current if self._is_current(others) else prepare(others))

        probes = self._probes(rest) if rest.blocks else None
        return Integrated(energy_at, flags, probes, objective.forward)

    def _grouped(self, q: Product) -> Grouped:
        objective = self.objective

        def energy(draws: tuple[Array, Array], context: tuple[Any, Any]) -> Array:
            return self._evaluate(objective.loss, self.key, context, draws)[0]

        def conditional(theta: Array, context: tuple[Any, Any]) -> tuple[Array, Array, Array]:
            (first, _), (last, _) = (sites[0] for sites in objective.binding.sites)
            params = objective.params(self.batch.put(self.blocks, context[0]), context[1])
            call = Call(params, self.key, self.rows, objective.inputs)
            fn = layers(call.trace(Pin(objective.guide, {first: theta}))[last]["fn"])[-1]
            shape = q.blocks[1].mean.shape
            return fn.loc.reshape(shape), fn.root.reshape(*shape, -1), fn.prior_precision

        key = jax.random.fold_in(self.key, 0)
        return Grouped.draw(key, q, jax.jit(energy), jax.jit(conditional), objective.forward)

    def _is_current(self, others: Any) -> bool:
        return all(map(operator.is_, jax.tree.leaves(others), jax.tree.leaves(self.others)))

    def _prior_energy(self, names: Sequence[str], others: Any) -> Energy:
        objective = self.objective
        params = objective.params(self.blocks, others) | (self.mutable or {})
        call = Call(params, self.key, self.rows, objective.inputs)

        def drawn(draws: Sequence[Array]) -> dict[str, Any]:
            return call.trace(objective.binding.pin(objective.guide, draws))

        # These priors depend on no draw, so the likelihood stays out of the second derivatives.
        means = [block.mean for block in self.batch.take(self.blocks).blocks]
        sites = call.trace(handlers.replay(objective.model, drawn(means)))

        def energy(draws: Sequence[Array]) -> Array:
            values = drawn(draws)
            return jnp.array([prior_energy(sites[n], values[n]["value"]) for n in names]).sum()

        return energy

    def _sample(self, key: Array, context: tuple[Any, Any]) -> Array:
        return self._evaluate(self.objective.loss, key, context)[0]

    def _evaluate(
        self, loss: Any, key: Array, context: tuple[Any, Any], draws: Any = None
    ) -> tuple[Array, Any]:
        parts, others = context
        params = self.objective.params(self.batch.put(self.blocks, parts), others)
        blocks = () if draws is None else parts
        return self.objective.evaluate(loss, key, params, self.mutable, self.rows, draws, blocks)


@dataclass(frozen=True)
class _Plain:
    """The loss of a guide with no Gaussian site."""

    sample: Callable[[tuple[Any, Any]], Array]

    def estimate(self, q: Product, others: Any) -> Estimate:
        raise TypeError("There is no Gaussian to take a natural gradient of.")

    def loss(self, q: Product, others: Any) -> Array:
        return jnp.asarray(self.sample(((), others)), float)

    quick_loss = loss
