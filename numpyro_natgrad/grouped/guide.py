"""The guide itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.core import Tracer
from jax.scipy.special import ndtri
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.util import periodic_repeat, sum_rightmost
from numpyro.infer import init_to_uniform
from numpyro.infer.autoguide import AutoGuide

from numpyro_natgrad.geometry import linalg, small
from numpyro_natgrad.grouped.finding import Trials, choose_layout
from numpyro_natgrad.grouped.priors import Prior, bijection_of, read_priors, residuals
from numpyro_natgrad.grouped.quantiles import mixture_quantile
from numpyro_natgrad.reading.groups import GROUPS, Conditional, Groups
from numpyro_natgrad.startup.explain import AllRows
from numpyro_natgrad.startup.site_checks import is_latent

# A group's quantiles mix over this many draws of the globals, or fewer where they would make
# more than so many numbers. With that many groups the globals hardly vary.
MOST_MIXED, LEAST_MIXED = 2048, 64
MIXED_ELEMENTS = 2**22
AUXILIARY = {"is_auxiliary": True}


class AutoHierarchicalNormal(AutoGuide):
    """A guide for grouped models, whose cost is linear in the number of groups.

    The globals θ have a dense Gaussian. Given them, each group's latents u are Gaussian,

        q(u | θ) ∝ p(u | θ) exp(−½ (u − loc)ᵀ precision (u − loc) + uᵀ tilt (θ − E θ, 1)),

    so that they narrow and widen with their prior p, as in a funnel. A prior that is not Gaussian,
    or a transformed Gaussian, is left out of that product.

    :param model: a NumPyro model.
    :param groups: the name of the groups' plate, or of latent sites whose first axis is the
        groups, or a list of such names. By default, the largest plate whose members are
        independent given all other latent sites. If there is none, the guide is dense.
    :param init_scale: the initial sd of every unconstrained latent.

    The other arguments are those of NumPyro's `AutoGuide`.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        groups: str | Sequence[str] | None = None,
        prefix: str = "auto",
        init_loc_fn: Callable[..., Any] = init_to_uniform,
        init_scale: float = 0.1,
        create_plates: Callable[..., Any] | None = None,
        forward_mode_differentiation: bool = False,
    ) -> None:
        if not init_scale > 0:
            raise ValueError(f"init_scale must be positive; got {init_scale}.")
        self._named = [groups] if isinstance(groups, str) else groups
        self._init_scale = init_scale
        super().__init__(
            model,
            prefix=prefix,
            init_loc_fn=init_loc_fn,
            create_plates=create_plates,
            forward_mode_differentiation=forward_mode_differentiation,
        )

    @property
    def group_sites(self) -> tuple[str, ...]:
        """The latent sites that were taken as the groups', once the guide has been called."""
        return tuple(self._layout.axes)

    def __call__(self, *args: Any, **kwargs: Any) -> dict[str, Array]:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        layout, name = self._layout, self._name
        # A dense site cannot be empty, so a model with no globals gets a spare one.
        start = self._start if self._start.size else jnp.zeros(1)
        mean = numpyro.param(name("loc"), start)
        root = numpyro.param(
            name("scale_tril"),
            jnp.eye(start.size) * self._init_scale,
            constraint=constraints.scaled_unit_lower_cholesky,
        )
        theta = numpyro.sample(
            f"_{name('latent')}", dist.MultivariateNormal(mean, scale_tril=root), infer=AUXILIARY
        )
        if not self._start.size:
            numpyro.factor(f"_{name('spare')}", -dist.Normal().log_prob(theta[0]))

        model, points = partial(self.model, *args, **kwargs), layout.unflatten(theta)
        if not layout.axes:
            return self._emit(points, read_priors(model, points, {}))
        sites, plate = self._sites(start.size), None
        if layout.plate:
            plate = self._create_plates(*args, **kwargs)[layout.plate]
        with ExitStack() as stack:
            rows = {} if plate is None else {plate.name: stack.enter_context(plate)}
            for index in rows.values():
                sites = [array[index] for array in sites]
            # The model's own plates would clash with the one that is open here.
            stack.close()
            fields, priors = self._condition(model, theta, mean, sites, rows)
            if plate is not None:
                stack.enter_context(plate)
                spare = tuple(range(1, -plate.dim))
                fields = [jnp.expand_dims(field, spare) for field in fields]
            spec = Groups(f"_{name('latent')}", self._site_names, layout.plate)
            fn = Conditional(*fields)
            drawn = numpyro.sample(f"_{name('groups')}", fn, infer={**AUXILIARY, GROUPS: spec})
            values = self._emit(layout.from_rows(drawn.reshape(len(drawn), -1)), priors)
        return self._emit(points, priors) | values

    def sample_posterior(
        self,
        rng_key: Array,
        params: Mapping[str, Any],
        *args: Any,
        sample_shape: tuple[int, ...] = (),
        **kwargs: Any,
    ) -> dict[str, Array]:
        """Draws of the latent and deterministic sites, for all the groups.

        `args` and `kwargs` are the model's. By default they are those of the latest fit.
        """
        args, kwargs = self._call(args, kwargs)
        kept = [name for name, s in self.prototype_trace.items() if s["type"] == "deterministic"]

        def draw(key: Array) -> dict[str, Array]:
            with handlers.block(), AllRows(), handlers.substitute(data=dict(params)):
                values = handlers.seed(self, key)(*args, **kwargs)
                if not kept:
                    return values
                model = handlers.seed(handlers.substitute(self.model, values), key)
                trace = handlers.trace(model).get_trace(*args, **kwargs)
            return values | {name: trace[name]["value"] for name in kept}

        draws = jax.lax.map(draw, jax.random.split(rng_key, math.prod(sample_shape)))
        return jax.tree.map(lambda x: x.reshape(*sample_shape, *x.shape[1:]), draws)

    def median(self, params: Mapping[str, Any], *args: Any, **kwargs: Any) -> dict[str, Array]:
        """Each latent site's median. The model's arguments are as for `sample_posterior`."""
        return {name: x[0] for name, x in self.quantiles(params, [0.5], *args, **kwargs).items()}

    def quantiles(
        self, params: Mapping[str, Any], quantiles: Any, *args: Any, **kwargs: Any
    ) -> dict[str, Array]:
        """Each latent site's marginal quantiles, along a new first axis.

        The model's arguments are as for `sample_posterior`.
        """
        args, kwargs = self._call(args, kwargs)
        model = partial(handlers.substitute(self.model, dict(params)), *args, **kwargs)
        levels = jnp.asarray(quantiles, float)
        with handlers.block():
            found = jax.jit(partial(self._quantiles, model))(dict(params), levels.ravel())
        return jax.tree.map(lambda x: x.reshape(*levels.shape, *x.shape[1:]), found)

    def note_data(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Make these the model's arguments for the methods that are given none."""
        if not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((args, kwargs))):
            self._data = args, kwargs

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        return (args, kwargs) if args or kwargs else self._data

    def _name(self, suffix: str) -> str:
        return f"{self.prefix}_{suffix}"

    @property
    def _site_names(self) -> tuple[str, str, str]:
        return self._name("group_loc"), self._name("group_precision"), self._name("group_tilt")

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        trace, model = self.prototype_trace, partial(self.model, *args, **kwargs)
        self._data: tuple[tuple, dict[str, Any]] = (), {}
        self.note_data(args, kwargs)
        priors = {name: site["fn"] for name, site in trace.items() if is_latent(site)}
        start = {
            name: bijection_of(fn).inv(biject_to(fn.support)(self._init_locs[name]))
            for name, fn in priors.items()
        }
        shapes = {name: jnp.shape(point) for name, point in start.items()}
        is_traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((args, kwargs)))
        trials = None if is_traced else Trials(model, shapes, self._forward_mode_differentiation)
        try:
            layout = self._layout = choose_layout(trace, shapes, self._named, trials)
        except Exception:
            self.prototype_trace = None
            raise
        self._start = layout.flatten(start)
        if layout.axes:
            self._following = trials.linear_sites(layout) if trials else tuple(layout.axes)
            self._group_start = periodic_repeat(layout.to_rows(start), layout.size, 0)

    def _sites(self, dim: int) -> list[Array]:
        start, names = self._group_start, self._site_names
        precision = jnp.eye(start.shape[1]) / self._init_scale**2
        precision = jnp.broadcast_to(precision, (len(start), *precision.shape))
        return [
            numpyro.param(names[0], start),
            numpyro.param(names[1], precision, constraint=constraints.positive_definite),
            numpyro.param(names[2], jnp.zeros((*start.shape, dim + 1))),
        ]

    def _condition(
        self, model: Callable, theta: Array, mean: Array, sites: Sequence[Array], rows: Mapping
    ) -> tuple[list[Array], dict[str, Prior]]:
        """The fields of the groups' `Conditional` given θ, and the priors."""
        layout, (centre, precision, tilt) = self._layout, sites

        def residual(groups: Array) -> tuple[Array, dict[str, Prior]]:
            points = layout.from_rows(groups)
            priors = read_priors(model, layout.unflatten(theta) | points, rows)
            kept = {n: r * (n in self._following) for n, r in residuals(priors, points).items()}
            return layout.to_rows(kept), priors

        at_centre, linear, priors = jax.linearize(residual, centre, has_aux=True)
        # Groups are independent, so each axis is probed in all of them at once.
        axes = jnp.eye(centre.shape[1], dtype=centre.dtype)
        slopes = jax.vmap(lambda x: linear(jnp.broadcast_to(x, centre.shape)), out_axes=1)(axes)
        root = small.cholesky(precision + small.product(slopes, slopes.mT))
        force = tilt @ jnp.append(theta - mean, 1) - linalg.times(slopes, at_centre)
        inverse = small.invert_lower(root)
        loc = centre + linalg.times(inverse.mT, linalg.times(inverse, force))
        return [loc, root, (slopes**2).sum(-1)], priors

    def _emit(self, points: Mapping[str, Array], priors: Mapping[str, Prior]) -> dict[str, Array]:
        """Declare the model's sites, as point masses that carry their bijections' Jacobians."""
        values = {}
        for name, point in points.items():
            bijection, event_dim = (
                priors[name].bijection,
                self.prototype_trace[name]["fn"].event_dim,
            )
            value = bijection(point)
            density = -bijection.log_abs_det_jacobian(point, value)
            density = sum_rightmost(density, jnp.ndim(density) - jnp.ndim(value) + event_dim)
            values[name] = numpyro.sample(name, dist.Delta(value, density, event_dim))
        return values

    def _quantiles(self, model: Callable, params: Mapping, levels: Array) -> dict[str, Array]:
        layout, mean, root = (
            self._layout,
            params[self._name("loc")],
            params[self._name("scale_tril")],
        )
        rows = {layout.plate: jnp.arange(layout.size)} if layout.plate else {}
        if layout.axes:
            sites = [params[name] for name in self._site_names]
            count = np.clip(MIXED_ELEMENTS // sites[0].size, LEAST_MIXED, MOST_MIXED)
            noise = np.random.default_rng(0).standard_normal((count // 2, mean.size))
            noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(0))

            def marginal(theta: Array) -> tuple[Array, Array]:
                fn = Conditional(*self._condition(model, theta, mean, sites, rows)[0])
                return fn.loc, jnp.linalg.norm(fn.root, axis=-1)

            mixed = jax.lax.map(marginal, mean + noise @ root.T)

        def at(level: Array) -> dict[str, Array]:
            points = layout.unflatten(mean + jnp.linalg.norm(root, axis=-1) * ndtri(level))
            if layout.axes:
                points |= layout.from_rows(mixture_quantile(level, *mixed))
            priors = read_priors(model, points, rows)
            return {name: priors[name].bijection(point) for name, point in points.items()}

        return jax.lax.map(at, levels)
