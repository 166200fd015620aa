"""The guide itself."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.core import Tracer
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.util import periodic_repeat, sum_rightmost
from numpyro.infer import init_to_uniform
from numpyro.infer.autoguide import AutoGuide

from numpyro_natgrad.grouped.conditioning import condition
from numpyro_natgrad.grouped.finding import Trials, choose_layout
from numpyro_natgrad.grouped.priors import Prior, bijection_of, read_priors
from numpyro_natgrad.grouped.quantiles import marginal_quantiles
from numpyro_natgrad.reading.groups import GROUPS, Conditional, Groups
from numpyro_natgrad.startup import Inputs
from numpyro_natgrad.startup.explain import AllRows
from numpyro_natgrad.startup.site_checks import StartError, is_latent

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

    prototype_trace: Any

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
        self._data: tuple[tuple, dict[str, Any], bool] | None = None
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
        args, kwargs = self._call(args, kwargs)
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
        sites, rows = self._sites(start.size), {}
        plate: Any = nullcontext()
        spare: tuple[int, ...] = ()  # the axes right of the plate's
        if layout.plate:
            plate = self._create_plates(*args, **kwargs)[layout.plate]
            with plate as index:
                sites, rows = [array[index] for array in sites], {layout.plate: index}
            spare = tuple(range(1, -plate.dim))
        fn, priors = condition(layout, model, theta, mean, sites, rows)
        fields = (
            jnp.expand_dims(x, spare) for x in (fn.loc, fn.precision_root, fn.prior_precision)
        )
        infer = {**AUXILIARY, GROUPS: Groups(f"_{name('latent')}", self._site_names, layout.plate)}
        with plate:
            drawn = numpyro.sample(f"_{name('groups')}", Conditional(*fields), infer=infer)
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
        names = self._name("loc"), self._name("scale_tril"), *self._site_names
        levels = jnp.asarray(quantiles, float)

        def find(params: dict[str, Any]) -> dict[str, Array]:
            model = partial(handlers.substitute(self.model, params), *args, **kwargs)
            arrays = (params[name] for name in names if name in params)
            return marginal_quantiles(self._layout, model, levels.ravel(), *arrays)

        with handlers.block():
            found = jax.jit(find)(dict(params))
        return jax.tree.map(lambda x: x.reshape(*levels.shape, *x.shape[1:]), found)

    def note_data(self, inputs: Inputs | None) -> None:
        """Make these the model's arguments for the calls that are given none."""
        leaves = jax.tree.leaves(inputs)
        if not any(isinstance(leaf, Tracer) for leaf in leaves):
            self._data = None if inputs is None else (inputs.args, inputs.kwargs, bool(leaves))

    def refuse_unseen_groups(self) -> None:
        """Raise if the groups would have to be found without the data that define them."""
        if self._named is None:
            raise StartError(
                "AutoHierarchicalNormal finds its groups from the data, which jit and vmap hide. "
                "Call init outside them first, or name the groups with groups=."
            )

    def _call(self, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        if self.prototype_trace is None:
            handlers.block(handlers.seed(self._setup_prototype, 0))(*args, **kwargs)
        if args or kwargs or self._data is None:
            return args, kwargs
        args, kwargs, were_traced = self._data
        if not were_traced:
            return args, kwargs
        inputs = jax.tree.map(jnp.asarray, Inputs.of(args, kwargs))
        return inputs.args, inputs.kwargs

    def _name(self, suffix: str) -> str:
        return f"{self.prefix}_{suffix}"

    @property
    def _site_names(self) -> tuple[str, str, str]:
        return self._name("group_loc"), self._name("group_precision"), self._name("group_tilt")

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        inputs = Inputs.constant(args, kwargs)
        if is_traced := bool(jax.tree.leaves(inputs)):
            self.refuse_unseen_groups()
        super()._setup_prototype(*args, **kwargs)
        trace, model = self.prototype_trace, partial(self.model, *args, **kwargs)
        self.note_data(inputs)
        priors = {name: site["fn"] for name, site in trace.items() if is_latent(site)}
        start = {
            name: bijection_of(fn).inv(biject_to(fn.support)(self._init_locs[name]))
            for name, fn in priors.items()
        }
        shapes = {name: jnp.shape(point) for name, point in start.items()}
        with handlers.block(), handlers.seed(rng_seed=0):
            plates = self._create_plates(*args, **kwargs) if self.create_plates else {}
        created = [name for name, plate in plates.items() if plate.subsample_size < plate.size]
        trials = None if is_traced else Trials(model, shapes, self._forward_mode_differentiation)
        try:
            layout = self._layout = choose_layout(trace, shapes, self._named, trials, created)
            layout.check_size()
        except Exception:
            self.prototype_trace = None
            raise
        self._start = layout.flatten(start)
        if layout.axes:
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

    def _emit(self, points: Mapping[str, Array], priors: Mapping[str, Prior]) -> dict[str, Array]:
        """Declare the model's sites, as point masses that carry their bijections' Jacobians."""
        values = {}
        for name, point in points.items():
            bijection = priors[name].bijection
            event_dim = self.prototype_trace[name]["fn"].event_dim
            value = bijection(point)
            density = -bijection.log_abs_det_jacobian(point, value)
            density = sum_rightmost(density, jnp.ndim(density) - jnp.ndim(value) + event_dim)
            values[name] = numpyro.sample(name, dist.Delta(value, density, event_dim))
        return values
