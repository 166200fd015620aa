"""One draw of each of ArviZ's groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpyro.distributions as dist
from jax import Array
from numpyro.primitives import Messenger

from numpyro_natgrad.posterior import sites
from numpyro_natgrad.posterior.fitted import Fitted
from numpyro_natgrad.posterior.keys import as_keys
from numpyro_natgrad.posterior.simulation import Simulate, is_simulated
from numpyro_natgrad.posterior.sites import Variable, is_data, variables
from numpyro_natgrad.startup import Inputs
from numpyro_natgrad.startup.site_checks import Site, Trace, is_latent

Groups = dict[str, dict[str, Variable]]
SIMULATION_KEYS = 5


@dataclass(frozen=True)
class DrawGroups:
    with_prior: bool

    def __call__(
        self, row: Array, fitted: Fitted, root: Array | None, new: Inputs | None
    ) -> Groups:
        """`row` holds the draw's key, and then `SIMULATION_KEYS` more."""
        key, *keys = as_keys(row)
        trace, log_p, log_q = fitted.draw(key, root)
        latents = {name: site["value"] for name, site in trace.items() if is_latent(site)}
        replicated = fitted.trace(Simulate(fitted.model(keys[0], latents), keys[0]))
        groups = {
            "posterior": variables(trace, sites.is_unknown),
            "posterior_predictive": variables(replicated, is_simulated),
            "log_likelihood": variables(trace, is_data, sites.log_prob),
            "sample_stats": {"log_p": Variable(log_p), "log_q": Variable(log_q)},
            "observed_data": variables(trace, is_data),
        }
        if self.with_prior:
            prior = fitted.trace(_RefuseFlatPriors(Simulate(fitted.model(keys[1], {}), keys[2])))
            groups["prior"] = variables(prior, sites.is_unknown)
            groups["prior_predictive"] = variables(prior, is_simulated)
        if new is not None:
            shared = {name: latents[name] for name in latents if not _is_per_row(name, trace)}
            model = _RefuseNewShapes(
                Simulate(fitted.model(keys[3], shared), keys[4]), shared, trace
            )
            groups["predictions"] = variables(
                replace(fitted, inputs=new).trace(model),
                lambda s: is_simulated(s) or (sites.is_unknown(s) and s["name"] not in shared),
            )
        return groups


def _is_per_row(name: str, trace: Trace) -> bool:
    """Whether a latent site has a value for each observation, which new rows do not share."""

    def plates(site: Site) -> set[str]:
        return {frame.name for frame in site["cond_indep_stack"]}

    observed = [plates(site) for site in trace.values() if is_data(site)]
    return any(rows and rows <= plates(trace[name]) for rows in observed)


class _RefuseFlatPriors(Messenger):
    def process_message(self, site: Site) -> None:
        if is_latent(site) and isinstance(sites.unwrapped(site["fn"]), dist.ImproperUniform):
            raise ValueError(
                f"Site '{site['name']}' has an improper prior, which has no draws: leave out "
                "prior=True."
            )


class _RefuseNewShapes(Messenger):
    def __init__(self, fn: Callable[..., Any], shared: Mapping[str, Any], fitted: Trace) -> None:
        super().__init__(fn)
        self.shapes = {name: fitted[name]["fn"].shape() for name in shared}

    def process_message(self, site: Site) -> None:
        name = site.get("name")
        if is_latent(site) and name in self.shapes and site["fn"].shape() != self.shapes[name]:
            raise ValueError(
                f"Site '{name}' was fitted with shape {self.shapes[name]}, but has shape "
                f"{site['fn'].shape()} on the data in predictions. Only a site that shares the "
                "observations' plates is drawn afresh; the others must keep their size."
            )
