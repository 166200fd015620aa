"""Sort a guide's parameters into those of Gaussian blocks and those left to Optax."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from numpyro_natgrad.reading.binding import Binding, BoundSite, Parameter
from numpyro_natgrad.reading.forms import DiagonalForm
from numpyro_natgrad.reading.groups import Groups, SitesForm
from numpyro_natgrad.reading.proof import gather_evidence, prove_form
from numpyro_natgrad.reading.screening import Unbindable, own_parameters
from numpyro_natgrad.reading.survey import Sighting, survey_guide


def read_guide(
    guide: Callable,
    params: Mapping[str, Any],
    args: tuple,
    kwargs: dict,
    *,
    excluded: Mapping[str, str] = MappingProxyType({}),
) -> Binding:
    """Bind every Gaussian site of `guide` that can safely take natural steps.

    Only shapes are needed, so this may be called inside `jit` or `vmap`.

    :param guide: a guide that is already set up.
    :param params: the shapes of the model's and the guide's constrained parameters.
    :param excluded: parameters whose whole site must go to Optax, each with the reason.
    """
    survey = survey_guide(guide, params, args, kwargs)
    refusals, candidates = {}, {}
    for site in survey.sites:
        if site.groups:
            continue
        if frozen := [name for name in excluded if name in site.sources]:
            refusals[site.name] = excluded[frozen[0]]
            continue
        try:
            candidates[site.name] = own_parameters(site, survey, params)
        except Unbindable as refusal:
            refusals[site.name] = f"site {site.name!r} {refusal}"

    evidence = gather_evidence(survey, candidates)
    bound = []
    for site in survey.sites:
        if owned := candidates.get(site.name):
            try:
                form = prove_form(site, owned, survey, evidence.get(site.name))
            except Unbindable as refusal:
                refusals[site.name] = f"site {site.name!r} {refusal}"
                continue
            weighted = site.weight is not None
            parameters = tuple(owned.values())
            place = site.layout, site.plates, weighted
            bound.append(BoundSite(site.name, form, parameters, *place, site.term))

    for site in survey.sites:
        if (groups := site.groups) is None:
            continue
        if [other.name for other in bound] == [groups.globals] and not excluded.keys() & {
            *groups.parameters
        }:
            bound.append(_bound_groups(site, groups, params))
        else:
            bound = [other for other in bound if other.name != groups.globals]
            why = "groups take natural steps only with their globals, and with no other Gaussian"
            refusals |= {site.name: why, groups.globals: why}
            site.rest |= {*groups.parameters}

    def reason(name: str) -> str:
        if name in excluded:
            return excluded[name]
        if name not in survey.domains:
            return "a model parameter"
        users = (refusals[s.name] for s in survey.sites if name in s.sources and s.name in refusals)
        is_grouped = any(site.groups for site in survey.sites)  # such a guide runs the model
        return next(users, "a model parameter" if is_grouped else "no site of the guide uses it")

    natural = {parameter.name for site in bound for parameter in site.parameters}
    return Binding(_group(bound), {name: reason(name) for name in params if name not in natural})


def _bound_groups(site: Sighting, groups: Groups, params: Mapping[str, Any]) -> BoundSite:
    arrays = {name: params[name] for name in groups.parameters}
    parameters = tuple(Parameter(name, x.shape, x.dtype, x.shape[1:]) for name, x in arrays.items())
    plates = ((0, groups.plate),) if groups.plate else ()
    layout = parameters[0].shape[:1]
    return BoundSite(site.name, SitesForm(), parameters, layout, plates, site.weight is not None)


def _group(sites: list[BoundSite]) -> tuple[tuple[BoundSite, ...], ...]:
    """Normal sites share the first block. Subsampled, integrated and other sites stand alone."""
    joined = tuple(
        s for s in sites if isinstance(s.form, DiagonalForm) and not (s.plates or s.term)
    )
    alone = tuple((site,) for site in sites if site not in joined)
    return (joined, *alone) if joined else alone
