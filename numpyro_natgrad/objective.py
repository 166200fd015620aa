"""A NumPyro model, guide and loss on given data, as the estimators that an iteration needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers, infer

from numpyro_natgrad.core.cubature import count_directions, draw_probes
from numpyro_natgrad.core.dual import Energy, Prior
from numpyro_natgrad.core.estimators import Cubature, Estimate, Estimator, Sampled
from numpyro_natgrad.core.natural import Batch
from numpyro_natgrad.geometry import Block
from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.reading import Binding, Following
from numpyro_natgrad.reading.priors import Call, prior_energy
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
        self, loss: Any, key: Array, params: dict, mutable: Any, rows: Rows, draws: Any = None
    ) -> tuple[Array, Any]:
        """The loss and the new mutable state, with the Gaussian sites pinned to any `draws`."""
        model, guide = self.model, self.guide
        if draws is not None:
            guide = self.binding.pin(guide, draws)
        if rows:
            model, guide = WithRows(model, rows), WithRows(guide, rows)
        args, kwargs = self.inputs.args, self.inputs.kwargs
        if not jax.tree.leaves(mutable):
            return loss.loss(key, params, model, guide, *args, **kwargs), None
        params = params | jax.lax.stop_gradient(mutable)
        result = loss.loss_with_mutable_state(key, params, model, guide, *args, **kwargs)
        return result["loss"], result["mutable_state"]

    def anchor_energy(self, blocks: tuple[Block, ...], point: Any, rows: Rows) -> Array:
        """The energy of (draw, others), with any other randomness held fixed."""
        draws = Product(blocks, ()).split(point[0])
        params = self.params(blocks, point[1])
        return self.evaluate(self.loss, jax.random.key(0), params, None, rows, draws)[0]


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
        count = count_directions(q.dim, q.width, objective.step_size)
        probes = draw_probes(jax.random.fold_in(self.key, 0), q.dim, count)
        correction = None
        if self.anchor is not None:
            row_energy = partial(objective.anchor_energy, self.blocks)
            correction = self.anchor.correction(row_energy, self.rows, objective.forward)

        def energy(draw: Array, context: tuple[Any, Any]) -> Array:
            value = self._evaluate(objective.elbo, self.key, context, q.split(draw))[0]
            return value if correction is None else value + correction((draw, context[1]))

        # `jit` keeps the trace, so that the model's Python code runs once however often it is used.
        cubature = Cubature(jax.jit(energy, inline=True), probes, objective.forward)
        if type(loss) in EXPECTATIONS:
            return cubature
        keys = jax.random.split(self.key, LOSS_SAMPLES)
        return Sampled(jax.jit(self._sample, inline=True), keys, cubature)

    def prior(self, following: Following | None) -> Prior | None:
        """What q follows on this batch. Rows outside the batch have no prior here, and stay."""
        if following is None or not following.sites:
            return None
        return Prior(following.blocks, partial(self._prior_energy, following.sites))

    def next_mutable(self) -> Any:
        """The mutable state that one draw of the guide leaves, as under `SVI`."""
        if not jax.tree.leaves(self.mutable):
            return self.mutable
        context = self.batch.take(self.blocks).blocks, self.others
        return self._evaluate(self.objective.loss, self.key, context)[1]

    def loss_at_mean(self) -> Array:
        q = self.batch.take(self.blocks)
        elbo, draws = self.objective.elbo, q.split(q.mean())
        return self._evaluate(elbo, self.key, (q.blocks, self.others), draws)[0]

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
        return self.objective.evaluate(loss, key, params, self.mutable, self.rows, draws)


@dataclass(frozen=True)
class _Plain:
    """The loss of a guide with no Gaussian site."""

    sample: Callable[[tuple[Any, Any]], Array]

    def estimate(self, q: Product, others: Any) -> Estimate:
        raise TypeError("There is no Gaussian to take a natural gradient of.")

    def loss(self, q: Product, others: Any) -> Array:
        return jnp.asarray(self.sample(((), others)), float)

    quick_loss = loss
