"""Choose a model's groups, by trying which of its plates keep theirs apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro import handlers, validation_enabled
from numpyro.infer.util import log_density

from numpyro_natgrad.grouped.layout import Layout, Shape
from numpyro_natgrad.grouped.priors import AtPoints, residuals
from numpyro_natgrad.startup.site_checks import StartError, Trace
from numpyro_natgrad.startup.tracers import compiled

# The trials start this near zero, so that no link overflows on unscaled data.
TRIAL_START = 1e-3
# Each moves half of the groups by about so much, and a lone pair of dependent groups escapes half
# of them. The long moves still show in the rounding of large data.
TRIAL_MOVES = (*[0.3] * 6, 1e3, 1e6)
REPEAT_MARGIN = 4


class Trials:
    """The model's gradient and its priors' residuals at trial points."""

    def __init__(
        self, model: Callable[[], Any], shapes: Mapping[str, Shape], forward: bool
    ) -> None:
        self._rng = np.random.default_rng(0)
        self._start = {n: TRIAL_START * self._rng.standard_normal(s) for n, s in shapes.items()}

        @validation_enabled(False)
        def evaluate(points: dict[str, Array]) -> tuple[dict[str, Array], dict[str, Array]]:
            def run(points: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
                placed = AtPoints(model, points, {})
                with handlers.block():
                    value = log_density(handlers.seed(placed, 0), (), {}, {})[0]
                return value, residuals(placed.priors, points)

            return (jax.jacfwd if forward else jax.grad)(run, has_aux=True)(points)

        self._evaluate = evaluate

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        return compiled(self._evaluate, self._start)

    @property
    def are_finite(self) -> bool:
        return all(np.isfinite(gradient).all() for gradient in self._at({})[0].values())

    @np.errstate(invalid="ignore")
    def dependent_site(self, layout: Layout) -> str | None:
        """A site whose gradient in one group changes at all when other groups move."""
        before, again = self._at({})[0], self._at({})[0]
        count = next(layout.shapes[name][axis] for name, axis in layout.axes.items())
        for size in TRIAL_MOVES:
            moves = self._rng.permutation(count) < count / 2
            after = self._at(self._move(layout, size * moves))[0]
            for name, axis in layout.axes.items():
                # A GPU may add in another order each time.
                noise = REPEAT_MARGIN * np.abs(again[name] - before[name]).max()
                change = np.compress(~moves, after[name] - before[name], axis)
                if (np.isfinite(change) & (np.abs(change) > noise)).any():
                    return name
        return None

    def linear_sites(self, layout: Layout) -> tuple[str, ...]:
        """Those whose residual is affine in their group, so that their joint prior is Gaussian."""
        move = self._move(layout, np.array(TRIAL_MOVES[:1]))
        found = [self._at({name: s * x for name, x in move.items()})[1] for s in (-1, 0, 1)]
        return tuple(name for name in layout.axes if _is_straight(*(r[name] for r in found)))

    def _move(self, layout: Layout, moves: np.ndarray) -> dict[str, np.ndarray]:
        move = {}
        for name, axis in layout.axes.items():
            noise = self._rng.standard_normal(layout.shapes[name])
            move[name] = np.moveaxis(np.moveaxis(noise, axis, -1) * moves, -1, axis)
        return move

    def _at(self, move: Mapping[str, np.ndarray]) -> Any:
        points = {name: start + move.get(name, 0) for name, start in self._start.items()}
        with jax.core.eval_context():  # The guide's set-up may itself be traced.
            return jax.device_get(self._compiled(points))


def _is_straight(back: np.ndarray, middle: np.ndarray, on: np.ndarray) -> bool:
    size = np.abs(back) + np.abs(on)
    tolerance = np.finfo(on.dtype).eps ** 0.5 * (size + size.mean())
    return bool((np.abs(on - 2 * middle + back) <= tolerance).all())


def choose_layout(
    trace: Trace,
    shapes: Mapping[str, Shape],
    names: Sequence[str] | None,
    trials: Trials | None,
    created: Sequence[str],
) -> Layout:
    """The named groups, or else the most numerous that are independent given the other sites.

    `created` are the plates that the guide subsamples, though the model may not.
    """
    plates: dict[str, dict[str, int]] = {}  # the axis of each latent site in each plate
    for name in shapes:
        for frame in trace[name]["cond_indep_stack"]:
            plates.setdefault(frame.name, {})[name] = len(trace[name]["fn"].batch_shape) + frame.dim
    if hidden := [plate for plate in plates if plate not in trace]:
        raise StartError(
            f"The plates {hidden} hold latent sites inside scan, which no autoguide can fit."
        )
    sizes = {plate: trace[plate]["args"][0] for plate in plates}
    subsampled = [
        plate for plate in plates if plate in created or len(trace[plate]["value"]) < sizes[plate]
    ]
    if len(subsampled) > 1:
        raise StartError(
            f"AutoHierarchicalNormal can subsample only the groups, but the plates {subsampled} "
            "all subsample latent sites. Use AutoNormal."
        )

    def layout_of(names: Sequence[str]) -> Layout:
        axes: dict[str, int] = {}
        for name in names:
            if name not in plates and not shapes.get(name):
                raise StartError(
                    f"groups names {name!r}, which is neither a plate with latent sites "
                    f"({list(plates)}) nor a latent site with an axis."
                )
            axes |= plates.get(name, {name: 0})
        counts = {name: shapes[name][axis] for name, axis in axes.items()}
        if len(set(counts.values())) > 1:
            raise StartError(f"These sites have different numbers of groups: {counts}.")
        if not subsampled:
            return Layout(shapes, axes, max(counts.values()))
        if axes != plates[subsampled[0]]:
            raise StartError(
                f"The plate {subsampled[0]!r} subsamples latent sites, so it must be the groups."
            )
        return Layout(shapes, axes, sizes[subsampled[0]], subsampled[0])

    if required := names or subsampled:
        layout = layout_of(required)
        if site := trials and trials.dependent_site(layout):
            raise StartError(
                f"The groups of site {site!r} are not independent given the other latent sites: "
                "a density involves several of them at once. Name other groups, or use "
                "AutoMultivariateNormal or AutoNormal."
            )
    else:
        layouts = map(layout_of, _candidates(plates, sizes))
        apart = (
            x for x in layouts if trials and trials.are_finite and not trials.dependent_site(x)
        )
        layout = next(apart, Layout(shapes, {}))
    following = trials.linear_sites(layout) if trials and layout.axes else tuple(layout.axes)
    return replace(layout, following=following)


def _candidates(plates: Mapping[str, Mapping], sizes: Mapping[str, int]) -> Iterator[list[str]]:
    """From the largest down. Plates of one size often index the same groups."""
    for size in sorted(set(sizes.values()) - {1}, reverse=True):
        alike = [plate for plate in plates if sizes[plate] == size]
        sites = [site for plate in alike for site in plates[plate]]
        if len(alike) > 1 and len(set(sites)) == len(sites):
            yield alike
        yield from ([plate] for plate in alike)
