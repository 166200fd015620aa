"""An autoguide's first call, which inspects the model and picks the initial values.

Made eagerly it compiles hundreds of operations one by one; under `jit` it leaves tracers in the
guide. Here it is one program, and the tracers are then exchanged for their values.
"""

import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.core import Tracer, eval_context
from jax.errors import UnexpectedTracerError
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.infer import autoguide
from numpyro.infer.autoguide import AutoGuide
from numpyro.infer.util import ModelInfo
from numpyro.primitives import Messenger

from numpyro_natgrad.startup.captures import reachable
from numpyro_natgrad.startup.explain import find_fault
from numpyro_natgrad.startup.inputs import Inputs
from numpyro_natgrad.startup.site_checks import (
    RefuseHugeMatrices,
    Site,
    StartError,
    Trace,
    check_observation_shapes,
    clear_error_for_no_rows,
    discrete_latent_error,
    is_latent,
)
from numpyro_natgrad.startup.tracers import run_compiled

# How NumPyro words the failures that it does not tie to a site.
_BAD_VALUE_MESSAGES = ("Cannot find valid initial parameters", "distribution got invalid")

_WRAPPING = threading.RLock()


class _NoValidStart(RuntimeError):
    pass


def set_up_guide(
    guide: Callable[..., Any],
    rng_key: jax.Array,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    init_params: Mapping[str, Any] | None = None,
) -> None:
    """Leave every autoguide in `guide` as `SVI.init` would, or as it was if that fails.

    Inside a JAX transformation, a fixed key and data of ones stand in for whatever is traced.
    """
    core = _unwrap(guide)
    if isinstance(core, AutoGuide) and core.prototype_trace is not None:
        return
    pending = [
        part
        for part in reachable(guide)
        if isinstance(part, AutoGuide) and part.prototype_trace is None
    ]
    call = ((rng_key, init_params, *args), kwargs)
    if not pending and isinstance(core, FunctionType) and not _asks_for_key(guide, *call):
        return
    try:
        with eval_context(), clear_error_for_no_rows():
            _set_up(guide, pending, *call)
    except UnexpectedTracerError:
        # The model closes over a tracer, so this guide cannot outlive the trace anyway.
        _first_call(guide, Inputs.constant(*call))


def _set_up(
    guide: Callable[..., Any],
    pending: list[AutoGuide],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    data = jax.tree.leaves(Inputs.of(args[2:], kwargs))
    data_are_traced = any(isinstance(leaf, Tracer) for leaf in data)

    def set_up_and_check(inputs: Inputs) -> jax.Array:
        searches = _first_call(guide, inputs)
        for search in searches:
            check_observation_shapes(search.model_trace)
            if data_are_traced:
                _warn_of_computed_supports(search.model_trace)
        # Compiled, NumPyro's search for valid initial values fails silently.
        return jnp.isfinite(ravel_pytree([search.param_info for search in searches])[0]).all()

    inputs = untouched = jax.tree.map(_stand_in, Inputs.constant(args, kwargs))
    # For a model that does array arithmetic on lists or pandas Series.
    as_arrays = jax.tree.map(_stand_in, Inputs.of(args, kwargs))
    try:
        for attempt in (untouched, as_arrays) if pending else ():
            try:
                concrete = jax.tree.map(jnp.asarray, attempt)
                with _undone_on_failure(pending):
                    if (
                        run_compiled(partial(set_up_and_check, concrete), pending)
                        or data_are_traced
                    ):
                        return
                    inputs = attempt
                    raise _NoValidStart("Cannot find valid initial parameters.")
            except (StartError, _NoValidStart):
                raise
            except Exception:  # If the fault is the model's, the eager call meets it again.
                continue
        with _undone_on_failure(pending):
            _first_call(guide, inputs)
    except StartError:
        raise
    except Exception as error:
        for part in pending:
            _raise_naming_site(error, part, inputs)
        raise


def _first_call(guide: Callable[..., Any], inputs: Inputs) -> list[ModelInfo]:
    rng_key, init_params, *args = inputs.args
    _, _, guide_seed = jax.random.split(rng_key, 3)

    def given_or_default(site: Site) -> Any:
        # A given value spares a random initialiser its key, which shifts the keys that follow.
        # Plain defaults serve as well here, and cannot have the wrong shape.
        is_random = site["type"] == "param" and not site["args"]
        return (init_params or {}).get(site["name"]) if is_random else None

    guide = handlers.substitute(handlers.seed(guide, guide_seed), substitute_fn=given_or_default)
    with _watched_searches() as searches, RefuseHugeMatrices():
        guide(*args, **inputs.kwargs)
    return searches


@contextmanager
def _watched_searches() -> Iterator[list[ModelInfo]]:
    """Record the autoguides' calls of `initialize_model`, and keep sites in the model's order.

    Its while loop sorts them by name, unless the first try is eager and succeeds. That order is
    the layout of `auto_loc`, which must not depend on the key or on compilation. NumPyro has no
    hook here, so the function is wrapped for the length of the call.
    """
    searches: list[ModelInfo] = []
    thread = threading.get_ident()

    def search(*args: Any, **kwargs: Any) -> ModelInfo:
        if threading.get_ident() != thread:
            return initialize_model(*args, **kwargs)
        # The model is validated as the user has chosen. The rest of the guide is `unvalidated`.
        validation.close()
        found = initialize_model(*args, **kwargs)
        validation.enter_context(numpyro.validation_enabled(False))
        searches.append(found)
        values = found.param_info.z
        in_order = {name: values[name] for name in found.model_trace if name in values}
        return found._replace(param_info=found.param_info._replace(z=in_order))

    with _WRAPPING, ExitStack() as validation:
        initialize_model = autoguide.initialize_model
        autoguide.initialize_model = search
        try:
            yield searches
        finally:
            autoguide.initialize_model = initialize_model


def _unwrap(guide: Any) -> Any:
    while isinstance(guide, (Messenger, partial)):
        guide = guide.func if isinstance(guide, partial) else guide.fn
    return guide


class _StopAtKey(Messenger):
    def process_message(self, site: Site) -> None:
        if site["type"] == "prng_key":
            raise InterruptedError


def _asks_for_key(
    guide: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """Whether a function may hide an autoguide, whose set-up begins by asking for a key.

    Tracing it up to that point is far cheaper than calling it eagerly.
    """
    try:
        jax.eval_shape(partial(_first_call, _StopAtKey(guide)), Inputs.constant(args, kwargs))
    except InterruptedError:
        return True
    except Exception:  # The guide's own fault is better reported by whoever traces it next.
        return False
    return False


def _stand_in(leaf: Any) -> Any:
    if not isinstance(leaf, Tracer):
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), leaf.shape)
    return np.ones(leaf.shape, leaf.dtype)


def _warn_of_computed_supports(model_trace: Trace) -> None:
    for name, site in model_trace.items():
        bounds = jax.tree.leaves(site["fn"].support) if is_latent(site) else []
        if any(isinstance(bound, Tracer) for bound in bounds):
            warnings.warn(
                f"The guide is being set up inside a JAX transformation, without the real data. If "
                f"the support of site '{name}' depends on them, call init outside it first.",
                stacklevel=2,
            )


@contextmanager
def _undone_on_failure(guides: list[AutoGuide]) -> Iterator[None]:
    states = [
        {name: value.copy() if type(value) is dict else value for name, value in vars(g).items()}
        for g in guides
    ]
    try:
        yield
    except BaseException:
        for guide, state in zip(guides, states, strict=True):
            guide.__dict__ = state
        raise


def _raise_naming_site(error: Exception, guide: AutoGuide, inputs: Inputs) -> None:
    """Raise a `StartError` if `error` is due to a site of the guide's model."""
    rng_key, _, *args = inputs.args
    model = handlers.substitute(
        handlers.seed(guide.model, rng_key), substitute_fn=guide.init_loc_fn
    )
    trace = None
    with suppress(Exception), numpyro.validation_enabled(False):
        trace = handlers.trace(model).get_trace(*args, **inputs.kwargs)
    if trace is None:
        return
    for name, site in trace.items():
        if is_latent(site) and site["fn"].support.is_discrete:
            raise discrete_latent_error(name, type(guide).__name__) from error
    check_observation_shapes(trace)
    if any(message in str(error) for message in _BAD_VALUE_MESSAGES):
        fault = find_fault(model, lambda *_, **__: None, {}, rng_key, args, inputs.kwargs)
        if fault is not None:
            raise StartError(fault) from error
