"""Why a loss or gradient is not finite at the start. This is the slow path, and runs eagerly."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.primitives import Messenger

from numpyro_natgrad.startup.initial import constraint_of
from numpyro_natgrad.startup.site_checks import Site, Trace, is_latent, is_observation, peeled

# The draw that failed is not known, so a few are tried.
_DRAWS = 4
NO_FAULT_FOUND = (
    "The loss or its gradient is not finite at the initial parameters, but no site was at "
    f"fault in {_DRAWS} further draws from the guide. Start the guide narrower (init_scale) or "
    "elsewhere (init_loc_fn, init_params), or call numpyro.enable_x64()."
)


class _Check(NamedTuple):
    """`bad` marks the rows at which `values`, described by `subject`, have `fault`."""

    subject: str
    fault: str
    values: Any
    bad: Any


def find_fault(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    params: Mapping[str, Any],
    rng_key: jax.Array,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> str | None:
    """A message that names the site, the cause and the first bad row. `params` are constrained."""

    def run(key: jax.Array, all_rows: bool, values: Mapping[str, Any]) -> tuple[Trace, Trace]:
        def trace(fn: Callable[..., Any], key: jax.Array) -> Trace:
            fn = handlers.substitute(handlers.seed(fn, key), {**params, **values})
            return handlers.trace(AllRows(fn) if all_rows else fn).get_trace(*args, **kwargs)

        guide_key, model_key = jax.random.split(key)
        guide_trace = trace(guide, guide_key)
        replayed = handlers.substitute(handlers.replay(model, guide_trace), values)
        return guide_trace, trace(replayed, model_key)

    # NumPyro's own validation would raise first, and without the site's name.
    with numpyro.validation_enabled(False), warnings.catch_warnings(action="ignore"):
        for key in jax.random.split(rng_key, _DRAWS):
            try:
                rerun = partial(run, key, True)
                traces = rerun({})
            except Exception:  # The model is written for batches of one size.
                rerun = partial(run, key, False)
                traces = rerun({})
            faults = chain(
                _parameter_faults(*traces), _value_faults(*traces), _gradient_faults(rerun, *traces)
            )
            if fault := next(faults, None):
                return f"The fit cannot start. {fault}"
    return None


class AllRows(Messenger):
    """Turns subsampling off, so that no bad row is missed and rows keep their numbers."""

    def process_message(self, site: Site) -> None:
        if site["type"] == "plate":
            size = site["args"][0]
            site["args"], site["value"] = (size, None), jnp.arange(size)


def _parameter_faults(guide_trace: Trace, model_trace: Trace) -> Iterator[str]:
    for name, site in chain(guide_trace.items(), model_trace.items()):
        if site["type"] != "param":
            continue
        subject, constraint = f"The initial value of parameter '{name}'", constraint_of(site)
        for leaf in map(jnp.asarray, jax.tree.leaves(site["value"])):
            yield from _describe(_Check(subject, "is not finite", leaf, ~jnp.isfinite(leaf)))
            free = biject_to(constraint).inv(leaf)
            bad = _any_in_event(
                ~jnp.isfinite(free), jnp.ndim(free) - leaf.ndim + constraint.event_dim
            )
            yield from _describe(_Check(subject, f"is not strictly inside {constraint}", leaf, bad))


def _value_faults(guide_trace: Trace, model_trace: Trace) -> Iterator[str]:
    for owner, trace in (("guide", guide_trace), ("model", model_trace)):
        for name, site in trace.items():
            if site["type"] == "sample":
                for check in _checks(site):
                    for fault in _describe(check):
                        yield f"At site '{name}' of the {owner}, {fault}"


def _checks(site: Site) -> Iterator[_Check]:
    """Causes come before their effects."""
    fn, counted = _unwrap(site["fn"])
    value = jnp.asarray(site["value"])
    drawn_or_given = "the observation" if is_observation(site) else "the drawn value"
    if is_observation(site):
        bad = _any_in_event(~jnp.isfinite(value), fn.event_dim)
        yield _Check(drawn_or_given, "is not finite", value, bad & counted)
    for subject, argument, constraint in _arguments(fn):
        bad = _any_in_event(jnp.isnan(argument), constraint.event_dim)
        fault = "is NaN (check the inputs that it is computed from)"
        yield _Check(subject, fault, argument, _where_counted(bad, counted))
    if value.size and fn.support is not None and not constraints.is_dependent(fn.support):
        fault = f"is outside the support of {type(fn).__name__}, {fn.support},"
        yield _Check(drawn_or_given, fault, value, ~jnp.asarray(fn.support(value)) & counted)
    for subject, argument, constraint in _arguments(fn):
        bad = _where_counted(~jnp.asarray(constraint(argument)), counted)
        yield _Check(subject, f"is outside {constraint}", argument, bad)
    log_density = fn.log_prob(value)
    yield _Check(
        "the log density", "is not finite", log_density, ~jnp.isfinite(log_density) & counted
    )


def _gradient_faults(
    rerun: Callable[[Mapping[str, Any]], tuple[Trace, Trace]], *traces: Trace
) -> Iterator[str]:
    def log_density(values: Mapping[str, Any], owner: int, name: str) -> jax.Array:
        site = rerun(values)[owner][name]
        return jnp.sum(site["fn"].log_prob(site["value"]))

    for owner, label in ((1, "model"), (0, "guide")):
        inputs = {
            name: jax.tree.map(lambda leaf: jnp.asarray(leaf, float), site["value"])
            for name, site in traces[owner].items()
            if site["type"] == "param"
            or (label == "model" and is_latent(site) and not site["fn"].support.is_discrete)
        }
        for name, site in traces[owner].items():
            if site["type"] != "sample":
                continue
            gradients = {}
            with suppress(ValueError):  # A while loop has no reverse-mode derivative.
                gradients = jax.grad(log_density)(inputs, owner, name)
            for variable, gradient in gradients.items():
                if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient)):
                    yield (
                        f"At site '{name}' of the {label}, the log density is finite but its "
                        f"gradient with respect to '{variable}' is not. Look for a square root or "
                        "norm at 0, or a NaN input that only a mask or jnp.where hides."
                    )


def _unwrap(fn: Any) -> tuple[Any, Any]:
    """The distribution under plates, `to_event` and masks, and which of its rows count."""
    counted = jnp.array(True)
    for layer in peeled(fn):
        if isinstance(layer, dist.Independent):
            counted = counted.reshape(counted.shape + (1,) * layer.reinterpreted_batch_ndims)
        elif isinstance(layer, dist.MaskedDistribution):
            counted &= layer._mask  # NumPyro has no public name for it.
    return layer, counted


def _arguments(fn: Any) -> Iterator[tuple[str, jax.Array, Any]]:
    for name, constraint in fn.arg_constraints.items():
        argument = vars(fn).get(name)
        if isinstance(argument, (jax.Array, np.ndarray, int, float)):
            checkable = constraints.real if constraints.is_dependent(constraint) else constraint
            yield f"the {name} of {type(fn).__name__}", jnp.asarray(argument), checkable


def _where_counted(bad: jax.Array, counted: jax.Array) -> jax.Array:
    try:
        np.broadcast_shapes(bad.shape, counted.shape)
    except ValueError:  # The argument has an axis of its own, such as a mixture's components.
        return bad
    return bad & counted


def _any_in_event(flags: jax.Array, event_dim: int) -> jax.Array:
    return flags.any(tuple(range(-min(event_dim, flags.ndim), 0)))


def _describe(check: _Check) -> Iterator[str]:
    bad, values = np.asarray(check.bad), np.asarray(check.values)
    if not bad.any():
        return
    message = f"{check.subject} {check.fault}"
    index = tuple(np.argwhere(bad)[0].tolist())
    if bad.size > 1:
        row = index[0] if len(index) == 1 else index
        message += f" in {bad.sum()} of {bad.size} rows, first at row {row}"
    if values.shape[: bad.ndim] == bad.shape:
        message = f"{message.rstrip(',')}: {np.array2string(values[index], threshold=8)}"
    yield f"{message.rstrip(',')}."
