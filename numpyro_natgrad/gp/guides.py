"""Guides for models with sparse GPs."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.infer.autoguide import AutoGuideList, AutoNormal

from numpyro_natgrad.geometry import Dense, Diagonal
from numpyro_natgrad.reading.terms import TERM, Term


class InducingGuide:
    """q(v) for one GP, which starts at the prior. It has an autoguide's methods."""

    def __init__(self, site: str, shape: tuple[int, ...], diagonal: bool, term: Term) -> None:
        self.site, self.shape, self.diagonal, self._term = site, shape, diagonal, term
        self._names = f"{site}_loc", f"{site}_scale" if diagonal else f"{site}_scale_tril"

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        start, constraint = jnp.ones(self.shape), constraints.positive
        if not self.diagonal:
            start = start[..., None] * jnp.eye(self.shape[-1])
            constraint = constraints.lower_cholesky
        loc = numpyro.param(self._names[0], jnp.zeros(self.shape))
        spread = numpyro.param(self._names[1], start, constraint=constraint)
        fn = self._distribution(loc, spread)
        return {self.site: numpyro.sample(self.site, fn, infer={TERM: self._term})}

    def gaussian(self, params: Mapping[str, Any]) -> Dense | Diagonal:
        loc, spread = (jnp.asarray(params[name]) for name in self._names)
        if self.diagonal:
            return Diagonal(loc.ravel(), spread.ravel())
        return Dense(loc.reshape(-1, self.shape[-1]), spread.reshape(-1, *spread.shape[-2:]))

    def sample_posterior(
        self, rng_key: Array, params: Mapping, *args: Any, sample_shape: tuple = (), **kwargs: Any
    ) -> dict[str, Any]:
        fn = self._distribution(*(params[name] for name in self._names))
        return {self.site: fn.sample(rng_key, sample_shape)}

    def median(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {self.site: params[self._names[0]]}

    def quantiles(self, params: Mapping[str, Any], quantiles: Any) -> dict[str, Any]:
        q = self.gaussian(params)
        values = dist.Normal(q.mean.ravel(), q.sd().ravel()).icdf(jnp.asarray(quantiles)[..., None])
        return {self.site: jnp.reshape(values, (*jnp.shape(values)[:-1], *self.shape))}

    def _distribution(self, loc: Any, spread: Any) -> dist.Distribution:
        if self.diagonal:
            return dist.Normal(loc, spread).to_event()
        return dist.MultivariateNormal(loc, scale_tril=spread).to_event()


def autoguide(
    model: Callable[..., Any], *gps: Any, rest: Callable[..., Any] = AutoNormal
) -> AutoGuideList:
    """A guide with each GP's own q, and `rest(model)` for all other latent sites."""
    zeros = {gp.guide.site: jnp.zeros(gp.guide.shape) for gp in gps}

    def is_hidden(site: dict[str, Any]) -> bool:
        return site["type"] == "deterministic" or site.get("name") in zeros

    guide = AutoGuideList(model)
    guide.append(rest(handlers.block(handlers.substitute(model, zeros), is_hidden)))
    for gp in gps:
        guide.append(gp.guide)
    return guide
