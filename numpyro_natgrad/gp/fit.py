"""`fit_natgrads`, in the place of GPJax's."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, TypeVar

import equinox as eqx
import jax
import numpy as np
import optax
from gpjax import Dataset
from gpjax.integrators import AnalyticalGaussianIntegrator
from jax import Array
from jax.core import Tracer
from jax.sharding import Mesh

from numpyro_natgrad import sharding
from numpyro_natgrad.core.iteration import Progress
from numpyro_natgrad.core.loop import run_steps
from numpyro_natgrad.core.rules import Backoff
from numpyro_natgrad.gp import checks, opening
from numpyro_natgrad.gp.families import Family, family_of, split
from numpyro_natgrad.gp.program import (
    Inputs,
    Program,
    State,
    advance,
    finish,
    mend,
    start,
    take_rows,
)
from numpyro_natgrad.gp.signatures import signature
from numpyro_natgrad.optimisers import Schedule, as_schedule, check_schedule
from numpyro_natgrad.startup.inputs import map_arrays

Model = TypeVar("Model")
Objective = Callable[[Any, Dataset], Array]

# GPJax's. It is a seed, since making a key on import would start JAX's backend.
DEFAULT_SEED = 42


def fit_natgrads(
    *,
    model: Model,
    objective: Objective | None = None,
    train_data: Dataset,
    optim: optax.GradientTransformation,
    natgrad_lr: float | Schedule | None = 0.1,
    key: Array | None = None,
    num_iters: int = 100,
    batch_size: int = -1,
    map_jitter: float = 0.0,
    backoff: float = 0.5,
    max_backoff: int = 5,
    beta_floor: float = 1e-8,
    log_rate: int = 10,
    verbose: bool = True,
    unroll: int = 1,
    safe: bool = True,
    mesh: Mesh | None = None,
) -> tuple[Model, Array]:
    """Fit a GPJax variational family: natural steps on q, and `optim` on everything else.

    The steps are those of `gpjax.fit_natgrads` (Salimbeni, Eleftheriadis and Hensman 2018; for
    the dual family, Adam, Chang, Khan and Solin 2021), except that one which would make the
    loss clearly worse is clamped, and then shortened.

    :param model: a `VariationalGaussian`, `WhitenedVariationalGaussian` or
        `DualVariationalGaussian`.
    :param objective: the loss, a function of the family and a batch; by default the negative ELBO.
    :param train_data: a `gpjax.Dataset`.
    :param optim: an Optax optimiser for the kernel, mean, likelihood and inducing inputs.
    :param natgrad_lr: the natural step size, at most 1, or an Optax schedule of them. With None
        the step size is automatic, the result is an average of iterates, and the fit stops once
        it has converged; the rest of the history then repeats the last loss.
    :param key: draws the batches; by default `jax.random.key(42)`.
    :param num_iters: the number of steps.
    :param batch_size: rows in a batch, drawn with replacement. With -1, or as many as there are,
        every batch is the whole of the data.
    :param map_jitter: added to the diagonals of the new whitened precision and covariance.
    :param backoff: multiplies the step size while the new precision is not positive definite.
    :param max_backoff: the most times that it does; after that the step is clamped.
    :param beta_floor: the least curvature of a row's log likelihood in the dual family's ELBO.
    :param log_rate: has no effect, as the progress bar is drawn by the clock.
    :param verbose: whether to show a progress bar.
    :param unroll: has no effect.
    :param safe: whether to check the arguments and the data.
    :param mesh: a `jax.sharding.Mesh` to spread the rows of `train_data` over.
    :return: the fitted family, and the loss before each step.
    """
    family, mesh = family_of(model), sharding.as_mesh(mesh)
    checks.check_model(model)
    schedule = natgrad_lr if callable(natgrad_lr) else None
    if safe:
        checks.check_settings(optim, verbose, batch_size, num_iters=num_iters, log_rate=log_rate)
        checks.check_data(model, train_data)
        if schedule is not None:
            check_schedule(schedule, 0, num_iters)
        elif not isinstance(natgrad_lr, Tracer):
            as_schedule(natgrad_lr)

    rows = int(batch_size) if 0 < batch_size < train_data.n else None
    objective, objective_signature = _objective(family, objective, model, train_data, rows)
    functions = (
        objective_signature,
        signature(lambda x: optim.update(x, optim.init(x), x), split(model)[0]),
        schedule and signature(schedule, np.array(0)),
    )
    rule = Backoff(backoff, max_backoff, map_jitter)
    holding = family.automatic_holding if natgrad_lr is None and not objective else family.holding
    program = Program(family, holding, rule, rows, mesh, functions, objective, optim, schedule)
    step_size = None if natgrad_lr is None or schedule else _as_array(natgrad_lr)
    key = jax.random.key(DEFAULT_SEED) if key is None else key
    inputs = Inputs(model, train_data, key, step_size, _as_array(beta_floor))

    with sharding.scope(mesh):
        fitted, history, progress = _fit(
            program, inputs, int(num_iters), natgrad_lr is None, verbose
        )
    if not isinstance(history, Tracer) and (skipped := int(progress.skipped)):
        warnings.warn(
            f"{skipped} of {int(progress.steps)} steps were skipped, as the loss or its "
            "gradient was not finite, or no step lowered it. Try float64, a larger jitter in the "
            "prior, or a smaller learning rate in optim.",
            RuntimeWarning,
            stacklevel=2,
        )
    return family.usable(fitted), history


def _fit(
    program: Program, inputs: Inputs, num_iters: int, stops_early: bool, verbose: bool
) -> tuple[Any, Array, Progress]:
    mesh = program.mesh
    if mesh is not None:
        inputs = map_arrays(partial(sharding.untyped, mesh), inputs)
    arrays, structure = jax.tree.flatten(inputs.data)  # a Dataset takes nothing but matrices
    spread = inputs._replace(data=(structure, sharding.split_rows(arrays, mesh)))
    inputs = inputs._replace(data=None)
    state, first_loss = start(program, inputs), None
    remedy, state = _remedy(program, inputs, state), sharding.replicated(state, mesh)
    if remedy:
        state, first_loss = mend(program, spread, state, remedy)
    state, history = run_steps(
        lambda state, steps, capacity: advance(program, spread, state, np.array(steps), capacity),
        lambda state: state.fit.progress,
        state,
        num_iters,
        stops_early,
        verbose,
    )
    state, first_loss = sharding.local((state, first_loss), mesh)
    history = history if first_loss is None else history.at[0].set(first_loss)
    return finish(program, inputs, state), history, state.fit.progress


def _remedy(program: Program, inputs: Inputs, state: State) -> Callable[..., Any] | None:
    """What the starting q needs. It is decided here, so that other fits do not compile it."""
    if isinstance(state.prior.root, Tracer):
        return None
    integrator = inputs.model.model.likelihood.integrator
    if isinstance(integrator, AnalyticalGaussianIntegrator):
        size = (
            inputs.step_size
            if program.schedule is None
            else program.schedule(state.fit.progress.steps)
        )
        return opening.solved if program.objective is None and size == 1 else None
    is_wide = np.asarray(state.prior.root).max() ** 2 > opening.WIDE_VARIANCE
    return opening.narrowed if is_wide else None


def _objective(
    family: Family, objective: Objective | None, model: Any, data: Dataset, rows: int | None
) -> tuple[Objective | None, Hashable]:
    """The objective and its signature, or None twice where the fused ELBO computes the same."""
    is_standard = family.is_standard(model)
    elbos = [partial(_negative, elbo) for elbo in family.elbos]
    if objective is None and is_standard:
        return None, None
    objective = objective or elbos[0]
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def on_batch(fn: Objective, arrays: Any, data: Dataset) -> Array:
        batch = data if rows is None else take_rows(data, np.zeros(rows, int))
        return fn(eqx.combine(arrays, rest), batch)

    found = signature(partial(on_batch, objective), arrays, data)
    if is_standard and any(found == signature(partial(on_batch, e), arrays, data) for e in elbos):
        return None, None
    # Custom derivatives show only in the gradient.
    return objective, signature(jax.value_and_grad(partial(on_batch, objective)), arrays, data)


def _negative(elbo: Objective, model: Any, data: Dataset) -> Array:
    return -elbo(model, data)


def _as_array(number: Any) -> Any:
    return number if isinstance(number, Tracer) else np.asarray(number, float)
