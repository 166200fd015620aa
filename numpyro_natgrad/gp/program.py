"""The compiled parts of `fit_natgrads`: its start, its steps and its result."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from gpjax import Dataset
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from numpyro_natgrad import sharding
from numpyro_natgrad.core.loop import take_steps
from numpyro_natgrad.core.natural import Batch, NaturalStep
from numpyro_natgrad.core.rules import Backoff
from numpyro_natgrad.geometry import Dense
from numpyro_natgrad.gp.estimators import AnyObjective, BatchLoss, FusedElbo
from numpyro_natgrad.gp.families import Family, combine, inducing_prior, is_frozen, split
from numpyro_natgrad.gp.holding import Holding
from numpyro_natgrad.gp.iterations import AutomaticIteration, GivenIteration
from numpyro_natgrad.gp.projection import Inducing
from numpyro_natgrad.optimisers import Schedule, as_numpyro_optimiser

# All of q is in every batch.
WHOLE = Batch((None,), (1.0,))


class Inputs(NamedTuple):
    """What may change between calls without compiling anew."""

    model: Any
    data: Any  # in a step, a Dataset's structure and its arrays, spread over any mesh
    key: Array
    step_size: Any  # a constant one, or None
    beta_floor: Array


class State(NamedTuple):
    fit: Any
    prior: Inducing  # the one whose whitened values the fit's q is over


@dataclass(frozen=True)
class Program:
    family: Family
    holding: Holding
    rule: Backoff
    batch_size: int | None
    mesh: Mesh | None
    functions: Hashable  # stands for the three below in comparisons
    objective: Callable[[Any, Dataset], Array] | None = field(compare=False)
    optim: optax.GradientTransformation = field(compare=False)
    schedule: Schedule | None = field(compare=False)

    def iteration(self, inputs: Inputs) -> Any:
        optim = as_numpyro_optimiser(optax.chain(self.optim, _keep_frozen()))
        is_subsampled = self.batch_size is not None
        if self.schedule is not None or inputs.step_size is not None:
            schedule = self.schedule or (lambda _: inputs.step_size)
            return GivenIteration(self.rule, optim, schedule, is_subsampled)
        rule = None if self.rule == Backoff() else self.rule
        natural = NaturalStep((False,), True, self.batch_size, rule)
        return AutomaticIteration(natural, optim, None)

    def estimator(self, inputs: Inputs, hypers: Any, step: Array) -> BatchLoss:
        data, rest = jax.tree.unflatten(*sharding.joined(inputs.data)), split(inputs.model)[1]
        if self.batch_size is not None:
            # GPJax's own batches: `split(key, n)[step]` is this key for any n.
            key = jax.random.fold_in(inputs.key, step)
            data = take_rows(data, jax.random.choice(key, data.n, (self.batch_size,)))
        if self.objective is not None:
            return AnyObjective(self.family, hypers, rest, data, self.objective)
        floor = inputs.beta_floor if self.family.floors_curvature else None
        return FusedElbo(self.holding, hypers, rest, data, floor)


@eqx.filter_jit
def start(program: Program, inputs: Inputs) -> State:
    prior = inducing_prior(inputs.model)
    q = program.family.read(inputs.model, prior)
    fit = program.iteration(inputs).init((q,), split(inputs.model)[0])
    # A weak type that the first steps made strong would compile them twice.
    return jax.tree.map(lambda x: jax.lax.convert_element_type(x, x.dtype), State(fit, prior))


@eqx.filter_jit
def mend(
    program: Program, inputs: Inputs, state: State, remedy: Callable[..., tuple[Dense, Array]]
) -> tuple[State, Array]:
    """The state with a remedy from `opening` applied to its q, and the loss before that."""
    estimator = program.estimator(inputs, split(inputs.model)[0], state.fit.progress.steps)
    q, loss = remedy(*state.fit.natural.blocks, estimator)
    return sharding.replicated((state._replace(fit=_with_q(state.fit, q)), loss), program.mesh)


@eqx.filter_jit
def advance(
    program: Program, inputs: Inputs, state: State, steps: Any, capacity: int
) -> tuple[State, Array]:
    iteration = program.iteration(inputs)

    def step(state: State) -> tuple[State, Array]:
        fit = state.fit
        hypers = iteration.optim.get_params(fit.optim_state)
        estimator = program.estimator(inputs, hypers, fit.progress.steps)
        if jax.tree.leaves(hypers):
            q = program.holding.carry(fit.natural.blocks[0], state.prior, estimator.prior)
            fit = _with_q(fit, q)
        fit, loss = iteration.step(fit, estimator, WHOLE)
        return State(fit, estimator.prior._replace(unwhiten=None)), loss

    def is_over(state: State) -> Array:
        progress = state.fit.progress
        return (progress.is_converged | progress.is_hopeless) & iteration.stops_early

    return sharding.replicated(take_steps(step, is_over, state, steps, capacity), program.mesh)


@eqx.filter_jit
def finish(program: Program, inputs: Inputs, state: State) -> Any:
    """The fitted GPJax model."""
    iteration, rest = program.iteration(inputs), split(inputs.model)[1]
    (q,), hypers = iteration.fitted(state.fit)
    model = combine(hypers, rest)
    prior = inducing_prior(model)
    if not iteration.stops_early:  # an average belongs to its own hyperparameters already
        q = program.holding.carry(q, state.prior, prior)
    return program.family.write(model, q, prior)


def take_rows(data: Dataset, rows: ArrayLike) -> Dataset:
    # The constructor would repeat its warning about float32.
    return Dataset.tree_unflatten(data.full_size, (data.X[rows], data.y[rows]))


def _with_q(fit: Any, q: Dense) -> Any:
    return fit._replace(natural=fit.natural._replace(blocks=(q,)))


def _keep_frozen() -> optax.GradientTransformation:
    """A frozen parameter has no gradient, but weight decay would still move it."""

    def keep(node: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, node) if is_frozen(node) else node

    return optax.stateless(lambda updates, _: jax.tree.map(keep, updates, is_leaf=is_frozen))
