"""`NatGradSVI`, the public class."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
from jax import Array
from jax.core import Tracer
from jax.sharding import Mesh
from numpyro.infer import Trace_ELBO
from numpyro.infer.svi import SVIRunResult

from numpyro_natgrad import posterior, sharding
from numpyro_natgrad.core.iteration import MAX_MISSES
from numpyro_natgrad.core.loop import CAPACITY, run_steps
from numpyro_natgrad.core.natural import MIN_AVERAGED
from numpyro_natgrad.core.rules import Rule, as_rule
from numpyro_natgrad.core.settling import MIN_SETTLING_STEPS
from numpyro_natgrad.optimisers import Schedule, as_numpyro_optimiser, as_schedule, check_schedule
from numpyro_natgrad.program import Program, Settings
from numpyro_natgrad.program_cache import ProgramCache
from numpyro_natgrad.report import ConvergenceWarning, Report
from numpyro_natgrad.startup import Inputs, StartError
from numpyro_natgrad.startup.explain import NO_FAULT_FOUND, find_fault
from numpyro_natgrad.startup.inputs import is_numeric_list, map_arrays
from numpyro_natgrad.state import NatGradState

METHODS = ("salimbeni", "dual")

Method = TypeVar("Method", bound=Callable[..., Any])


def _scoped(method: Method) -> Method:
    @wraps(method)
    def scoped(self: "NatGradSVI", /, *args: Any, **kwargs: Any) -> Any:
        with sharding.scope(self.mesh):
            return method(self, *args, **kwargs)

    return cast(Method, scoped)


class NatGradSVI:
    """Stochastic variational inference with natural gradients: a drop-in for NumPyro's `SVI`.

    The guide's Gaussian sites take natural steps, and every other parameter goes to `optim`.

    :param model: a NumPyro model.
    :param guide: a guide for it, such as `AutoMultivariateNormal(model)`.
    :param optim: an Optax or `numpyro.optim` optimiser for the parameters outside Gaussian
        sites. By default, damped Newton steps for up to 128 numbers, and Adam for more.
    :param loss: any NumPyro ELBO; `Trace_ELBO()` by default.
    :param natgrad_lr: the natural step size, at most 1, or an Optax schedule of them; every step
        is then taken. By default the step size and the stop are automatic.
    :param method: what stays fixed while `optim` moves its parameters. `"salimbeni"` holds q.
        `"dual"` holds q's sites, nat(q) − nat(prior), so that q follows a Gaussian prior with
        learnable parameters. `report` says which sites follow.
    :param rule: how a natural step keeps the precision positive definite: `"backoff"`,
        `"projected"`, `"proximal"`, `"mirror_expectation"`, `"mirror_natural"`, `"retraction"`,
        `"unconstrained"`, or an object from `numpyro_natgrad.rules`. By default a step is changed
        only where it would break the fit.
    :param mesh: a `jax.sharding.Mesh` to spread the rows of the model's arguments over. With no
        such rows, it spreads each step's draws.
    :param static_kwargs: further keyword arguments for the model and the guide.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        optim: Any = None,
        loss: Any = None,
        *,
        natgrad_lr: float | Schedule | None = None,
        method: str = "salimbeni",
        rule: Rule | str | None = None,
        mesh: Mesh | None = None,
        **static_kwargs: Any,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be {' or '.join(map(repr, METHODS))}; got {method!r}.")
        self.mesh = sharding.as_mesh(mesh)
        self.model = model
        self.guide = guide
        self.optim = None if optim is None else as_numpyro_optimiser(optim)
        self.loss = Trace_ELBO() if loss is None else loss
        self.natgrad_lr = natgrad_lr
        self.static_kwargs = static_kwargs
        settings = Settings(
            model,
            guide,
            self.optim,
            loss=self.loss,
            schedule=as_schedule(natgrad_lr),
            max_step_size=1.0 if natgrad_lr is None or callable(natgrad_lr) else float(natgrad_lr),
            rule=as_rule(rule),
            is_dual=method == "dual",
            mesh=self.mesh,
        )
        self._programs = ProgramCache(settings)

    @_scoped
    def init(
        self, rng_key: Array, *args: Any, init_params: Mapping | None = None, **kwargs: Any
    ) -> NatGradState:
        """The initial state. `init_params` are constrained values that replace the defaults."""
        program, inputs = self._prepare(rng_key, args, kwargs, init_params)
        self._programs.note_data(inputs)
        data = sharding.split_rows(inputs, self.mesh)
        state = self._start(program, rng_key, data, init_params)
        is_finite = program.is_finite_at_mean(state, data)
        if not isinstance(is_finite, Tracer) and not is_finite:
            self._raise_fault(state, inputs)
        return state

    @_scoped
    def get_params(self, svi_state: NatGradState) -> dict[str, Any]:
        """The constrained values of the model's and the guide's parameters."""
        return sharding.local(dict(svi_state.params), self.mesh)

    @_scoped
    def update(
        self,
        svi_state: NatGradState,
        *args: Any,
        forward_mode_differentiation: bool = False,
        **kwargs: Any,
    ) -> tuple[NatGradState, Array]:
        """Take one step, and return the new state and the loss before it.

        A step that is not finite leaves the parameters as they were. A scheduled step size outside
        [0, 1] raises; under `jit` it leaves them too, gives a NaN loss and shows in `report`.
        """
        program, inputs = self._prepare_for(svi_state, args, kwargs)
        self._programs.note_data(inputs)
        state, loss = program.update(
            *self._laid_out(svi_state, inputs), forward_mode_differentiation
        )
        if callable(self.natgrad_lr) and not isinstance(loss, Tracer) and np.isnan(loss):
            check_schedule(self.natgrad_lr, int(svi_state.fit.progress.steps), 1)
        return state, sharding.local(loss, self.mesh)

    stable_update = update

    @_scoped
    def evaluate(self, svi_state: NatGradState, *args: Any, **kwargs: Any) -> Array:
        """The loss at the current parameters, as the next `update` would return it."""
        program, inputs = self._prepare_for(svi_state, args, kwargs)
        return sharding.local(program.evaluate(*self._laid_out(svi_state, inputs)), self.mesh)

    @_scoped
    def run(
        self,
        rng_key: Array,
        num_steps: int,
        *args: Any,
        progress_bar: bool = True,
        stable_update: bool = False,
        forward_mode_differentiation: bool = False,
        init_state: NatGradState | None = None,
        init_params: Mapping | None = None,
        **kwargs: Any,
    ) -> SVIRunResult:
        """Take up to `num_steps` steps, and return the parameters, the state and the losses.

        With the automatic step size the run stops once it has converged, and the remaining
        losses repeat the last. It warns with `ConvergenceWarning` if it ends short. `init_state`
        overrides `rng_key` and `init_params`. Every update is stable, whatever `stable_update`.
        """
        if num_steps < 1:
            raise ValueError("num_steps must be a positive integer.")
        if init_state is None:
            program, inputs = self._prepare(rng_key, args, kwargs, init_params)
            data = sharding.split_rows(inputs, self.mesh)
            start = self._start(program, rng_key, data, init_params)
        else:
            program, inputs = self._prepare_for(init_state, args, kwargs)
            start, data = self._laid_out(init_state, inputs)
            start = program.resumed(start, start.fit.progress.is_converged)
        self._programs.note_data(inputs)
        if callable(self.natgrad_lr) and not isinstance(start.fit.progress.steps, Tracer):
            check_schedule(self.natgrad_lr, int(start.fit.progress.steps), num_steps)

        def advance(state: NatGradState, steps: int, capacity: int) -> tuple[NatGradState, Array]:
            return program.advance(state, data, steps, capacity, forward_mode_differentiation)

        state, losses = run_steps(
            advance,
            lambda state: state.fit.progress,
            start,
            num_steps,
            program.stops_early,
            progress_bar,
            program.pace,
        )
        if not isinstance(losses, Tracer):
            self._check_data(program, start, state, inputs)
            state = self._judged(program, state, inputs, partial(advance, capacity=CAPACITY))
        return SVIRunResult(self.get_params(state), state, losses)

    def report(self, result: SVIRunResult | NatGradState) -> Report:
        """Whether a run converged, in how many steps, and which parameters took natural steps."""
        return Report.of(_state_of(result))

    @_scoped
    def diagnose(
        self, key: Array, result: SVIRunResult | NatGradState, *args: Any, **kwargs: Any
    ) -> posterior.Diagnosis:
        """Whether the optimiser converged, whether the guide is close to the posterior, and what
        to try next. `args` and `kwargs` are the data, as for `run`."""
        fitted, key = self._fitted(result, args, kwargs), sharding.local(key, self.mesh)
        return posterior.diagnose(fitted, key, self.report(result))

    def to_arviz(
        self,
        key: Array,
        result: SVIRunResult | NatGradState,
        *args: Any,
        num_samples: int = 1000,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        prior: bool = False,
        predictions: Mapping[str, Any] | None = None,
        correction: str | None = None,
        **kwargs: Any,
    ) -> Any:
        """One chain of draws on all the rows: an `InferenceData`, or a `DataTree` for ArviZ 1.

        :param args: the data, as for `run`; `kwargs` likewise.
        :param coords: the labels along each named dimension.
        :param dims: the names of a site's dimensions. By default its plates name them.
        :param prior: whether to add the groups `prior` and `prior_predictive`.
        :param predictions: the model's keyword arguments for new data.
        :param correction: `"importance"` resamples the draws, if Pareto k allows.
            `"linear_response"` restores the covariance that a diagonal guide leaves out.
        """
        new = None if predictions is None else {**self.static_kwargs, **predictions}
        options = coords or {}, dims or {}, prior, new, correction
        with sharding.scope(self.mesh):  # `_scoped` would add a frame under its warnings
            fitted, key = self._fitted(result, args, kwargs), sharding.local(key, self.mesh)
            return posterior.to_arviz(fitted, key, num_samples, *options)

    def plot_progress(self, result: SVIRunResult | NatGradState) -> Any:
        """A matplotlib figure of the loss, the step size and the estimated gap, by step."""
        return posterior.plot_progress(_state_of(result))

    def _fitted(
        self, result: SVIRunResult | NatGradState, args: tuple, kwargs: dict
    ) -> posterior.Fitted:
        state = _state_of(result)
        self.report(state)  # refuses a batch of fits
        program, inputs = self._prepare_for(state, args, kwargs)
        return self._as_fitted(program, state._replace(params=result.params), inputs)

    def _as_fitted(self, program: Program, state: NatGradState, inputs: Inputs) -> posterior.Fitted:
        params = {**state.params, **(state.mutable_state or {})}
        return posterior.Fitted(*sharding.local((params, inputs), self.mesh), program)

    def _start(
        self, program: Program, rng_key: Array, data: Inputs, init_params: Mapping | None
    ) -> NatGradState:
        rng_key, given = sharding.replicated((rng_key, _with_arrays(init_params)), self.mesh)
        return program.init(rng_key, data, given)

    def _laid_out(self, state: NatGradState, inputs: Inputs) -> tuple[NatGradState, Inputs]:
        return sharding.replicated(state, self.mesh), sharding.split_rows(inputs, self.mesh)

    def _prepare(
        self, rng_key: Array, args: tuple, kwargs: dict, init_params: Mapping | None = None
    ) -> tuple[Program, Inputs]:
        call = rng_key, args, dict(**kwargs, **self.static_kwargs), init_params
        if self.mesh is not None:
            call = map_arrays(partial(sharding.untyped, self.mesh), call)
        return self._programs.get(*call)

    def _prepare_for(
        self, state: NatGradState, args: tuple, kwargs: dict
    ) -> tuple[Program, Inputs]:
        program, inputs = self._prepare(state.rng_key, args, kwargs)
        if state.roles != program.roles:
            raise ValueError(
                f"This state is from another model, guide, optim or method. It has the parameters "
                f"{sorted(state.params)}, of which {sorted(state.roles.natural)} took natural "
                f"steps; here {sorted(program.roles.natural)} take them."
            )
        return program, inputs

    def _raise_fault(self, state: NatGradState, inputs: Inputs, otherwise: str = "") -> None:
        params, key, inputs = sharding.local((state.params, state.rng_key, inputs), self.mesh)
        fault = find_fault(self.model, self.guide, params, key, inputs.args, inputs.kwargs)
        if message := fault or otherwise:
            raise StartError(message)

    def _check_data(
        self, program: Program, start: NatGradState, end: NatGradState, inputs: Inputs
    ) -> None:
        """Raise if the run never got going, or if it kept missing batches with a bad row."""
        before, after = start.fit.progress, end.fit.progress
        if not np.asarray(after.skipped):
            return
        if after.not_finite == after.steps - before.steps:
            self._raise_fault(start, inputs, NO_FAULT_FOUND)
        if after.skipped == after.steps or (program.plates and after.not_finite):
            self._raise_fault(end, inputs)

    def _judged(
        self, program: Program, state: NatGradState, inputs: Inputs, advance: Callable
    ) -> NatGradState:
        progress = state.fit.progress
        if np.asarray(progress.is_converged):
            return state
        minimises = getattr(program.iteration.optim, "minimises", False)
        if not program.iteration.stops_early and (minimises or not state.roles.optax):
            # The last step may have been the one that got there. A few more, on a copy, tell.
            steps = MIN_SETTLING_STEPS if minimises else MIN_AVERAGED + 1
            trial = advance(program.resumed(state, True), steps)[0].fit.progress
            if trial.is_converged:
                progress = progress._replace(is_converged=trial.is_converged, gap=trial.gap)
                return state._replace(fit=state.fit._replace(progress=progress))
        report = Report.of(state)
        message = report.verdict
        # Naming a site compiles a program, which a run too short to have run away is spared.
        # It also takes all the data to one device, where those of a mesh may not fit.
        if report.may_be_improper and report.steps >= MAX_MISSES and self.mesh is None:
            fitted = self._as_fitted(program, state, inputs)
            message = f"{message} {posterior.name_runaways(fitted)}".rstrip()
        warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return state


def _state_of(result: SVIRunResult | NatGradState) -> NatGradState:
    return result if isinstance(result, NatGradState) else result.state


def _with_arrays(init_params: Mapping | None) -> dict[str, Any] | None:
    """Lists of numbers as arrays, which `jit` would otherwise take for pytrees."""
    if init_params is None:
        return None
    return {k: np.asarray(v, float) if is_numeric_list(v) else v for k, v in init_params.items()}
