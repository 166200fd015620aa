"""A fitted model and guide on all of their data, one draw at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro import handlers

from numpyro_natgrad.geometry.product import Product
from numpyro_natgrad.posterior.sites import is_enumerated, log_prob, sample_sites
from numpyro_natgrad.program import Program
from numpyro_natgrad.startup import Inputs
from numpyro_natgrad.startup.explain import AllRows
from numpyro_natgrad.startup.site_checks import Trace, is_latent

# Folding this into a key gives one that splitting it does not. Unlike a split's, its cost is
# compiled away if only the original key is used, as it usually is.
FAR = 2**31 - 1


class Draw(NamedTuple):
    trace: Trace  # the model's
    log_p: Array
    log_q: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fitted:
    params: Mapping[str, Any]  # with any mutable state
    inputs: Inputs
    program: Program = field(metadata={"static": True})

    @property
    def cache(self) -> dict[Any, Any]:
        """For compiled code, which then lives exactly as long as the fit's own."""
        return vars(self.program).setdefault("_posterior_cache", {})

    @property
    def gaussian(self) -> Product:
        """The guide's Gaussian sites, at full size."""
        blocks = self.program.binding.read(self.params)
        return Product(blocks, (1.0,) * len(blocks))

    @property
    def gaussian_shape(self) -> Product:
        """The same with shapes for arrays, which compiles nothing."""
        blocks = jax.eval_shape(self.program.binding.read, self.params)
        return Product(blocks, (1.0,) * len(blocks))

    def model(self, key: Array, latents: Mapping[str, Any]) -> Callable[..., Any]:
        """The model with its fitted parameters, these latent values, and no subsampling."""
        return self._bound(handlers.substitute(self.program.settings.model, latents), key)

    def trace(self, fn: Callable[..., Any]) -> Trace:
        return handlers.trace(fn).get_trace(*self.inputs.args, **self.inputs.kwargs)

    def draw(self, key: Array, root: Array | None = None) -> Draw:
        """A draw of the guide, or with covariance root rootᵀ in its Gaussian's own coordinates.

        `root` is lower triangular.
        """
        if root is None:
            return self._draw(key, self.program.settings.guide)
        q, noise = self.gaussian, jax.random.normal(key, root.shape[:1])
        draw = self.draw_at(jax.random.fold_in(key, FAR), q.mean() + q.colour(root @ noise))
        log_q = (q.dim - noise @ noise) / 2 - q.entropy() - jnp.log(jnp.diagonal(root)).sum()
        return draw._replace(log_q=draw.log_q + log_q)

    def draw_at(self, key: Array, point: Array) -> Draw:
        """A draw with the Gaussian sites at `point`, whose own density is left out of log q."""
        guide = self.program.settings.guide
        return self._draw(key, self.program.binding.pin(guide, self.gaussian.split(point)))

    def _bound(self, fn: Callable[..., Any], key: Array) -> Callable[..., Any]:
        def parameter(site: dict[str, Any]) -> Any:
            return self.params.get(site["name"]) if site["type"] in ("param", "mutable") else None

        return AllRows(handlers.substitute(handlers.seed(fn, key), substitute_fn=parameter))

    def _draw(self, key: Array, guide: Callable[..., Any]) -> Draw:
        model_key = jax.random.fold_in(key, FAR)
        guided = sample_sites(self.trace(self._bound(guide, key)))
        latents = {name: site["value"] for name, site in guided.items() if is_latent(site)}
        trace = self.trace(self.model(model_key, latents))
        unguided = [s for name, s in trace.items() if is_latent(s) and name not in latents]
        log_q = sum((log_prob(site).sum() for site in guided.values()), jnp.zeros(()))
        if any(map(is_enumerated, unguided)):
            trace, log_p = self._sum_out(model_key, latents, trace)
        else:
            terms = ((_scale(s) * log_prob(s)).sum() for s in sample_sites(trace).values())
            log_p = sum(terms, jnp.zeros(()))
            log_q += sum(log_prob(site).sum() for site in unguided)  # drawn from their prior
        # A scale that the whole guide shares only changes the loss's unit, not its optimum.
        unit = jnp.array([jnp.min(_scale(site)) for site in guided.values()] or [1.0]).min()
        return Draw(trace, log_p / unit, log_q)

    def _sum_out(self, key: Array, latents: Mapping, trace: Trace) -> tuple[Trace, Array]:
        """A trace with the enumerated sites drawn from their posterior, and log p without them."""
        from numpyro.contrib import funsor

        sites = sample_sites(trace).values()
        free_dim = min((f.dim for site in sites for f in site["cond_indep_stack"]), default=0) - 1
        with funsor.plate_to_enum_plate():
            model = funsor.enum(self.model(key, latents), free_dim)
            log_p = funsor.log_density(model, self.inputs.args, self.inputs.kwargs, {})[0]
        inferred = self.trace(funsor.infer_discrete(self.model(key, latents), free_dim, 1, key))
        values = {name: site["value"] for name, site in inferred.items() if is_latent(site)}
        return self.trace(self.model(key, values)), log_p


def _scale(site: Mapping[str, Any]) -> Any:
    return 1.0 if site["scale"] is None else site["scale"]
