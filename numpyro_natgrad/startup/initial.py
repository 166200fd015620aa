"""What `SVI.init` computes, as a traceable function that leaves parameters constrained."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform
from numpyro.primitives import Messenger

from numpyro_natgrad.startup.inputs import is_numeric_list
from numpyro_natgrad.startup.site_checks import (
    RefuseHugeMatrices,
    Site,
    StartError,
    Trace,
    check_latent,
    check_observation_shapes,
    check_shared_rows,
    clear_error_for_no_rows,
    is_latent,
    unvalidated,
)


class Start(NamedTuple):
    """Constrained parameters, each one's map from the reals, mutable state, and the next key."""

    params: dict[str, Any]
    transforms: dict[str, Transform]
    mutable_state: dict[str, Any] | None
    rng_key: jax.Array


def initial_values(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    loss: Any,
    rng_key: jax.Array,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    init_params: Mapping[str, Any] | None = None,
) -> Start:
    """The values that `SVI.init` would start from. Call `set_up_guide` before tracing this.

    Raises `StartError` for any fault that shows in the names and shapes of the sites.
    """
    given = {name: _as_parameter(value) for name, value in (init_params or {}).items()}
    rng_key, model_seed, guide_seed = jax.random.split(rng_key, 3)
    with clear_error_for_no_rows(), RefuseHugeMatrices(), _ParameterReader(given):
        guide = handlers.seed(unvalidated(guide), guide_seed)
        guide = handlers.substitute(guide, substitute_fn=_param(given))
        guide_trace = handlers.trace(guide).get_trace(*args, **kwargs)
        model = _follow_guide(handlers.seed(model, model_seed), guide_trace, loss)
        model = handlers.substitute(
            model, substitute_fn=_param(_values(guide_trace, "param") | given)
        )
        with _LatentChecker(guide_trace, loss):
            model_trace = handlers.trace(model).get_trace(*args, **kwargs)
    check_observation_shapes(model_trace)
    check_shared_rows(model_trace, guide_trace)

    sites = {
        name: site
        for trace in (model_trace, guide_trace)
        for name, site in trace.items()
        if site["type"] in ("param", "mutable")
    }
    params = _values(sites, "param")
    mutable_state = _values(sites, "mutable")
    if unmatched := sorted(given.keys() - sites.keys()):
        raise StartError(
            f"init_params has names that match no parameter: {unmatched}. "
            f"The parameters of this model and guide are {sorted(params)}."
        )
    transforms = {name: biject_to(constraint_of(sites[name])) for name in params}
    params, mutable_state = jax.tree.map(strongly_typed, (params, mutable_state))
    return Start(params, transforms, mutable_state or None, rng_key)


def constraint_of(site: Site) -> constraints.Constraint:
    return site["kwargs"].get("constraint", constraints.real)


def _values(trace: Trace, site_type: str) -> dict[str, Any]:
    return {name: site["value"] for name, site in trace.items() if site["type"] == site_type}


def _param(values: Mapping[str, Any]) -> Callable[[Site], Any]:
    """Substitutes by name, but never at a sample site that happens to have that name."""
    return lambda site: values.get(site["name"]) if site["type"] in ("param", "mutable") else None


def _follow_guide(model: Callable[..., Any], guide_trace: Trace, loss: Any) -> Callable[..., Any]:
    if not getattr(loss, "multi_sample_guide", False):
        return handlers.replay(model, guide_trace)
    draws = _values(guide_trace, "sample")
    return handlers.substitute(model, {name: draw[0] for name, draw in draws.items() if draw.size})


def strongly_typed(value: Any) -> jax.Array:
    """A weak type that the first step strengthens would compile everything a second time."""
    return jnp.asarray(value, jax.typeof(value).dtype) if jax.typeof(value).weak_type else value


def _as_parameter(value: Any) -> Any:
    def as_float(leaf: Any) -> jax.Array:
        array = jnp.asarray(leaf)
        return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(float)

    return as_float(value) if is_numeric_list(value) else jax.tree.map(as_float, value)


class _ParameterReader(Messenger):
    """Makes parameters float arrays, and checks given ones before a wrong shape can do harm."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__()
        self.given = given

    def postprocess_message(self, site: Site) -> None:
        if site["type"] != "param":
            return
        name = site["name"]
        site["value"] = _as_parameter(site["value"])
        if name not in self.given:
            return
        default = handlers.block(handlers.seed(site["fn"], 0))
        wanted = jax.eval_shape(lambda: _as_parameter(default(*site["args"])))
        found_shape, wanted_shape = (jax.tree.map(jnp.shape, v) for v in (site["value"], wanted))
        # A module looks its parameters up with no default, and so declares no shape.
        if wanted is not None and found_shape != wanted_shape:
            raise StartError(
                f"init_params['{name}'] has shape {found_shape}, but that parameter has shape "
                f"{wanted_shape}."
            )


class _LatentChecker(Messenger):
    """Checks each latent site before it is drawn, which an improper prior would not survive."""

    def __init__(self, guide_trace: Trace, loss: Any) -> None:
        super().__init__()
        self.guide_trace = guide_trace
        self.loss = loss

    def process_message(self, site: Site) -> None:
        if is_latent(site) and (site["value"] is None or site["name"] in self.guide_trace):
            check_latent(site, self.guide_trace, self.loss)
