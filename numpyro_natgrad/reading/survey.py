"""Run a guide on shapes alone, and note each site and what it is computed from."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers, validation_enabled
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from numpyro_natgrad.reading.dataflow import Dataflow, Output
from numpyro_natgrad.reading.groups import GROUPS, Groups
from numpyro_natgrad.reading.pinning import (
    Message,
    is_weighted,
    layers,
    log_prob,
    pinned,
    row_weights,
)
from numpyro_natgrad.reading.terms import TERM, Term


class Source(Enum):
    """What a value may come from, besides the parameters, which go by their names."""

    DATA = auto()
    DRAW = auto()
    STATE = auto()


@dataclass
class Sighting:
    """One sample site. Only a Gaussian that the guide itself draws has fields."""

    name: str
    obstacle: str | None = None
    fields: dict[str, Output] = field(default_factory=dict)
    rest: frozenset = frozenset()  # the sources of its value and density, the fields apart
    weight: frozenset | None = None  # the sources of its scale and mask, if it has either
    row_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of each field
    layout: tuple[int, ...] = ()  # the axes that the rows are flattened from, at full size
    plates: tuple[tuple[int, str], ...] = ()  # (axis, plate) for each subsampled axis
    term: Term | None = None
    groups: Groups | None = None

    @property
    def sources(self) -> frozenset:
        return self.rest.union(*(output.sources for output in self.fields.values()))


@dataclass
class Survey:
    sites: list[Sighting]
    domains: dict[str, str]  # what each of the guide's parameters is constrained to
    indices: dict[str, np.ndarray]  # the rows that each subsampled plate took in this run
    dataflow: Dataflow


# Checking a Cholesky factor compiles and allocates a d × d array, even under a trace.
@validation_enabled(False)
def survey_guide(guide: Callable, params: Mapping[str, Any], args: tuple, kwargs: dict) -> Survey:
    try:
        return _survey(guide, params, (args, kwargs), (jax.ShapeDtypeStruct, Array, np.ndarray))
    except Exception:
        # The guide may need concrete data, as np.unique does. Any other error comes again.
        return _survey(guide, params, (args, kwargs), (jax.ShapeDtypeStruct,))


def _survey(guide: Callable, params: Mapping[str, Any], call: tuple, abstract: tuple) -> Survey:
    leaves, structure = jax.tree.flatten(call)
    data = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, abstract)}
    surveyor = _Surveyor()

    def run(inputs: dict) -> dict:
        args, kwargs = jax.tree.unflatten(
            structure, [inputs[Source.DATA].get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        key, draw_mark = inputs[Source.DRAW]
        surveyor.traced = _Traced(draw_mark, inputs[Source.STATE], {})
        values = {name: inputs[name] for name in params}
        with handlers.seed(rng_seed=key), surveyor, handlers.substitute(data=values):
            guide(*args, **kwargs)
        arrays = surveyor.traced.arrays
        del surveyor.traced  # no tracer may outlive its trace
        return arrays

    inputs: dict[Any, Any] = {
        **params,
        Source.DATA: data,
        Source.DRAW: (jax.eval_shape(jax.random.key, 0), 0.0),
        Source.STATE: False,
    }
    dataflow = Dataflow(run, inputs, enclosing=Source.DATA)
    for site in surveyor.sites.values():
        outputs = dataflow.outputs[site.name]
        site.fields = {name: outputs["fields"][name] for name in site.row_shapes}
        site.rest = frozenset().union(*(leaf.sources for leaf in jax.tree.leaves(outputs["rest"])))
        site.weight = outputs["weight"].sources if "weight" in outputs else site.weight
    return Survey(list(surveyor.sites.values()), surveyor.domains, surveyor.indices, dataflow)


class _Traced(NamedTuple):
    draw_mark: Array  # stands for every Gaussian's draw
    state_mark: Array  # is mixed into all mutable state
    arrays: dict[str, dict[str, Any]]  # by site


class _Surveyor(Messenger):
    """Pins every Gaussian, so that a parameter seen elsewhere did not get there by a draw."""

    traced: _Traced

    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, Sighting] = {}
        self.domains: dict[str, str] = {}
        self.indices: dict[str, np.ndarray] = {}
        self.plate_sizes: dict[str, int] = {}
        self.rng = np.random.default_rng(0)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "param":
            self.domains[msg["name"]] = _domain(msg["kwargs"].get("constraint", constraints.real))
        elif msg["type"] == "plate":
            self._choose_rows(msg)
        elif msg["type"] == "mutable":
            state = msg["args"][0] if msg["value"] is None else msg["value"]
            msg["value"] = jax.tree.map(lambda x: jnp.where(self.traced.state_mark, x, x), state)
        elif msg["type"] == "sample":
            self._sight(msg)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            density = log_prob(msg["fn"], msg["value"], msg["intermediates"])
            self.traced.arrays[msg["name"]]["rest"] = (msg["value"], density, msg["scale"])

    def _choose_rows(self, msg: Message) -> None:
        name, (size, count) = msg["name"], msg["args"]
        if msg["value"] is not None:
            count = len(msg["value"])
        if count != size:
            self.plate_sizes[name] = size
            rows = self.indices.setdefault(name, self.rng.choice(size, count, replace=False))
            msg["value"] = jnp.asarray(rows)

    def _sight(self, msg: Message) -> None:
        site = self.sites[msg["name"]] = Sighting(msg["name"], term=msg["infer"].get(TERM))
        arrays = self.traced.arrays[site.name] = {}
        gaussian = layers(msg["fn"])[-1]
        fields = _gaussian_fields(gaussian)
        if GROUPS in msg["infer"] and not _obstacle(msg):
            site.groups = msg["infer"][GROUPS]
            site.weight = frozenset() if is_weighted(msg) else None
            msg["fn"] = pinned(msg["fn"], jnp.broadcast_to(self.traced.draw_mark, gaussian.shape()))
            return
        site.obstacle = _obstacle(msg) if fields else "is not Gaussian"
        if site.obstacle:
            return

        arrays["fields"] = {name: value for name, (value, _) in fields.items()}
        site.row_shapes = {name: shape for name, (_, shape) in fields.items()}
        if is_weighted(msg):
            arrays["weight"] = row_weights(msg)

        # Rows that `to_event` or a transform took out of the site's batch form a last axis.
        layout = list(msg["fn"].batch_shape)
        rows_in_event = math.prod(gaussian.batch_shape) // math.prod(layout)
        frames = [frame for frame in msg["cond_indep_stack"] if frame.name in self.indices]
        site.plates = tuple((len(layout) + frame.dim, frame.name) for frame in frames)
        for axis, plate in site.plates:
            layout[axis] = self.plate_sizes[plate]
        site.layout = (*layout, rows_in_event)
        msg["fn"] = pinned(msg["fn"], jnp.broadcast_to(self.traced.draw_mark, gaussian.shape()))


def _domain(constraint: Any) -> str:
    """The name of the set that a constraint allows, however it is parametrised."""
    if isinstance(constraint, constraints.independent):
        return _domain(constraint.base_constraint)
    if isinstance(constraint, constraints.greater_than | constraints.greater_than_eq):
        bound = constraint.lower_bound
        return "positive" if isinstance(bound, int | float) and bound == 0 else "other"
    names = {
        type(constraints.real): "real",
        type(constraints.lower_cholesky): "cholesky",
        type(constraints.scaled_unit_lower_cholesky): "cholesky",
        type(constraints.softplus_lower_cholesky): "cholesky",
        type(constraints.positive_definite): "positive_definite",
    }
    return names.get(type(constraint), "other")


def _gaussian_fields(fn: dist.Distribution) -> dict[str, tuple[Array, tuple[int, ...]]]:
    """Each defining array with the shape of one row of it: location first, then spread."""
    if type(fn) is dist.Normal:
        return {"loc": (fn.loc, ()), "scale": (fn.scale, ())}
    if type(fn) is dist.MultivariateNormal:
        given = fn.get_args()
        name = next(
            n for n in ("precision_matrix", "covariance_matrix", "scale_tril") if n in given
        )
        return {"loc": (fn.loc, fn.event_shape), name: (given[name], fn.event_shape * 2)}
    if type(fn) is dist.LowRankMultivariateNormal:
        return {
            "loc": (fn.loc, fn.event_shape),
            "scale": (jnp.sqrt(fn.cov_diag), fn.event_shape),
            "cov_factor": (fn.cov_factor, fn.cov_factor.shape[-2:]),
        }
    return {}


def _obstacle(msg: Message) -> str | None:
    """Why a Gaussian site cannot be bound, whatever its parameters are."""
    if not msg["infer"].get("natgrad", True):
        return 'has infer={"natgrad": False}'
    if msg["value"] is not None:
        return "is observed, substituted or drawn inside control flow"
    if msg["kwargs"].get("sample_shape"):
        return "is drawn several times, by sample_shape"
    stack = layers(msg["fn"])
    if 0 in stack[-1].shape():
        return "is empty"
    for layer in stack:
        expands = type(layer) is dist.ExpandedDistribution
        if expands and math.prod(layer.batch_shape) != math.prod(layer.base_dist.batch_shape):
            return "is tied: one Gaussian is expanded over several elements"
    return None
