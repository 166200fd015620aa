"""Find the model's latent sites whose prior the guide's Gaussians can follow."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers, validation_enabled

from numpyro_natgrad.geometry import Block, LowRank
from numpyro_natgrad.reading.binding import Binding
from numpyro_natgrad.reading.dataflow import Dataflow, Output
from numpyro_natgrad.reading.pinning import Message, layers
from numpyro_natgrad.reading.survey import Source
from numpyro_natgrad.startup import Inputs
from numpyro_natgrad.subsampling import Plate, WithRows

NOT_GAUSSIAN = "its prior is not a Normal or MultivariateNormal in the guide's coordinates"
# Values that went through a transform and its inverse agree to this, even in float32.
ROUND_TRIP = 1e-4


@dataclass(frozen=True)
class Following:
    sites: tuple[str, ...]  # of the model
    blocks: tuple[int, ...]  # those that hold them, apart from integrated ones
    reasons: tuple[tuple[str, str], ...]  # why each other latent site does not follow


class Call(NamedTuple):
    """All that one run of the model or the guide takes."""

    params: Mapping[str, Any]
    key: Array
    rows: Mapping[str, Array]
    inputs: Inputs

    @validation_enabled(False)
    def trace(self, fn: Callable[..., Any]) -> dict[str, Message]:
        fn = handlers.substitute(WithRows(fn, self.rows), data=self.params)
        traced = handlers.trace(handlers.seed(fn, self.key))
        return traced.get_trace(*self.inputs.args, **self.inputs.kwargs)


def prior_energy(site: Message, value: Array) -> Array:
    """The site's share of the loss, with its scale and mask."""
    return -jnp.sum((1.0 if site["scale"] is None else site["scale"]) * site["fn"].log_prob(value))


def find_following(
    model: Callable[..., Any],
    guide: Callable[..., Any],
    binding: Binding,
    plates: Sequence[Plate],
    params: Mapping[str, Any],
    inputs: Inputs,
) -> Following:
    """Only shapes are needed, so the answer holds for any data and parameters of these shapes."""
    blocks = jax.eval_shape(binding.read, params)
    latents: list[str] = []

    def run(given: dict) -> dict[str, dict[str, Array]]:
        (data, batch_key), (key, mark) = given[Source.DATA], given[Source.DRAW]
        rows = {plate.name: plate.draw(batch_key) for plate in plates}
        call = Call({name: given[name] for name in params}, key, rows, data)
        batch = binding.batch(WithRows(guide, rows), call.params, data.args, data.kwargs)
        sizes = [None if part.index is None else len(part.index) for part in batch]
        drawn = call.trace(binding.pin(guide, [given[i][:size] for i, size in enumerate(sizes)]))
        replayed = {name: _marked(site, mark) for name, site in drawn.items()}
        found = {}
        for name, site in call.trace(handlers.replay(model, replayed)).items():
            if site["type"] == "sample" and not site["is_observed"]:
                latents.append(name)
                if name in drawn and (outputs := _sight(site, drawn[name]["value"])):
                    found[name] = outputs
        return found

    key = jax.eval_shape(jax.random.key, 0)
    # A block's draw is a source that goes by its index.
    sources: dict[Any, Any] = {i: block.mean for i, block in enumerate(blocks)} | dict(params)
    sources |= {Source.DATA: (inputs, key), Source.DRAW: (key, False)}
    flow = Dataflow(run, sources, enclosing=Source.DATA)

    reasons = {name: _obstacle(flow.outputs.get(name), binding, blocks) for name in latents}
    if points := {name: flow.outputs[name]["points"] for name in latents if not reasons[name]}:
        trials = flow.evaluate(points, _trial_draws(blocks))
        reasons |= {name: _mismatch(*(trial[name] for trial in trials)) for name in points}
    sites = tuple(name for name in latents if not reasons[name])
    terms = {name: term.obstacle for name, term in binding.terms.values()}
    reasons |= terms
    return Following(
        sites + tuple(name for name, obstacle in terms.items() if not obstacle),
        tuple(sorted({index for name in sites for index in points[name].sources})),
        tuple((name, reason) for name, reason in reasons.items() if reason),
    )


def _marked(site: Message, mark: Array) -> Message:
    """The site with a value that shows in the dataflow as a draw, even if it is a point mass."""
    if site["type"] != "sample":
        return site
    return site | {"value": jax.tree.map(lambda x: jnp.where(mark, x, x), site["value"])}


def _sight(site: Message, value: Array) -> dict[str, Array]:
    """A Gaussian prior's energy at a constant, and its argument, with one event a row."""
    *wrappers, gaussian = layers(site["fn"])
    if type(gaussian) not in (dist.Normal, dist.MultivariateNormal):
        return {}
    energy = prior_energy(site, jnp.ones(jnp.shape(value)))
    for wrapper in wrappers:
        for transform in reversed(getattr(wrapper, "transforms", ())):
            value = transform.inv(value)
    return {"energy": energy, "points": jnp.reshape(value, (-1, *(gaussian.event_shape or (1,))))}


def _obstacle(
    outputs: Mapping[str, Output] | None, binding: Binding, blocks: Sequence[Block]
) -> str | None:
    """What the dataflow alone has against a site."""
    if outputs is None:
        return NOT_GAUSSIAN
    prior, points = outputs["energy"].sources, outputs["points"].sources
    if Source.DRAW in prior:
        return "its prior depends on another latent"
    if not prior & binding.reasons.keys():
        return "its prior has no learnable parameter"
    indices = points & set(range(len(blocks)))
    if not indices:
        return "its guide takes no natural steps"
    if any(isinstance(blocks[index], LowRank) for index in indices):
        return "a low-rank guide cannot follow a prior"
    return None if points == indices else NOT_GAUSSIAN


def _trial_draws(blocks: Sequence[Block]) -> list[dict[int, np.ndarray]]:
    """Draws a, b and ab + a, and one that is constant within each row."""
    rng, trials = np.random.default_rng(0), []
    for block in blocks:
        a, b, c = rng.uniform(0.5, 1.5, (3, *block.mean.shape)).astype(block.mean.dtype)
        by_row = np.repeat(c.reshape(len(c), -1)[:, 0], c[0].size).reshape(c.shape)
        trials.append((a, b, a * b + a, by_row))
    return [dict(enumerate(draws)) for draws in zip(*trials, strict=True)]


def _mismatch(a: np.ndarray, b: np.ndarray, combined: np.ndarray, by_row: np.ndarray) -> str | None:
    """What the prior's arguments at the trial draws have against a site."""
    # Only a selection of coordinates commutes with both sums and products.
    if not np.allclose(a * b + a, combined, rtol=ROUND_TRIP):
        return NOT_GAUSSIAN
    if not np.allclose(by_row, by_row[:, :1], rtol=ROUND_TRIP):
        return "its prior correlates values that the guide keeps independent"
    return None
