"""`SparseGP`: a Gaussian process as one term of a NumPyro model."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from numpyro_natgrad.geometry import Dense, Diagonal, linalg
from numpyro_natgrad.gp import chunks, tangents
from numpyro_natgrad.gp.checks import as_rows
from numpyro_natgrad.gp.guides import InducingGuide
from numpyro_natgrad.gp.hyperparameters import (
    Hyperparameter,
    find_hyperparameters,
    with_hyperparameters,
)
from numpyro_natgrad.gp.moments import inducing_moments, row_moments
from numpyro_natgrad.gp.observation import Values
from numpyro_natgrad.gp.projection import Inducing, Projection
from numpyro_natgrad.reading.terms import GAUSSIAN

INDUCING_INPUTS = "inducing_inputs"


class SparseGP:
    """A sparse variational GP (Hensman, Fusi and Lawrence 2013) for any NumPyro model.

    Its latent site `<name>.whitened` is v ~ N(0, I), where the inducing values are u = μ + Lv and
    LLᵀ = K(Z, Z). Each hyperparameter is a site named by its path, as `<name>.kernel.variance`.

    :param prior: a GPJax `Prior`. Its parameters are learnt, from the values that they have,
        unless they are wrapped in `paramax.non_trainable`.
    :param inducing_inputs: Z, of shape (m, d) or (m,).
    :param priors: distributions for hyperparameters, by path. These become latent sites.
    :param num_outputs: the number of independent functions, which share the kernel and Z.
    :param diagonal: whether q(v) has a diagonal covariance.
    :param learn_inducing: whether Z is the parameter `<name>.inducing_inputs`.
    """

    def __init__(
        self,
        name: str,
        prior: Any,
        inducing_inputs: Any,
        *,
        priors: Mapping[str, dist.Distribution] | None = None,
        num_outputs: int | None = None,
        diagonal: bool = False,
        learn_inducing: bool = False,
    ) -> None:
        self.name, self.prior, self.priors = name, prior, dict(priors or {})
        self.inducing_inputs = as_rows(np.asarray(inducing_inputs, float))
        if not len(self.inducing_inputs) or not jnp.isfinite(self.inducing_inputs).all():
            raise ValueError(f"The inducing inputs of '{name}' must be finite, and at least one.")
        self._free = find_hyperparameters(prior)
        if learn_inducing:
            self._free[INDUCING_INPUTS] = Hyperparameter(
                self.inducing_inputs, dist.constraints.real
            )
        if unknown := sorted(self.priors.keys() - self._free.keys()):
            raise ValueError(f"priors names {unknown}, but '{name}' has only {sorted(self._free)}.")
        outputs = () if num_outputs is None else (num_outputs,)
        shape = (*outputs, len(self.inducing_inputs))
        self.guide = InducingGuide(f"{name}.whitened", shape, diagonal, self)
        self._chunk_rows = max(chunks.most_rows(shape[-1]) // math.prod(outputs), 1)
        self._predict = jax.jit(self._marginals)

    def sample(self) -> Callable[[Any], Values]:
        """Declare the GP's sites, and return f, whose `f(inputs)` goes to `observe`.

        Call it once in the model, outside any plate.
        """
        values, site = {path: self._declare(path) for path in self._free}, self.guide.site
        with handlers.trace() as trace:
            v = numpyro.sample(site, dist.Normal().expand(self.guide.shape).to_event())
        if trace[site]["cond_indep_stack"]:
            raise ValueError(f"Call sample() of the GP '{self.name}' outside any plate.")
        if (q := trace[site].get(GAUSSIAN)) is not None:
            # The site scores q's mean. This is the rest of the prior's expected log density.
            numpyro.factor(f"{site}_spread", -(q[1] ** 2).sum() / 2)
        return self._function(values, jnp.asarray(v), q, q is not None and bool(self._free))

    def predict(self, params: Mapping[str, Any], inputs: Any) -> tuple[np.ndarray, np.ndarray]:
        """The mean and variance of f at each of the inputs, a chunk of them at a time.

        :param params: the fitted parameters. Add a value for each hyperparameter that has a
            prior, as `params | guide.median(params)` does.
        """
        if missing := [n for path in self._free if (n := f"{self.name}.{path}") not in params]:
            raise ValueError(
                f"params has no value for {missing}. For hyperparameters with priors, pass "
                "params | guide.median(params), or a draw in place of the median."
            )
        moments = partial(self._predict, self._read(params), self.guide.gaussian(params))
        return chunks.predict_in_chunks(moments, inputs, self._chunk_rows)

    @property
    def is_learnt(self) -> bool:
        return len(self._free) > len(self.priors)

    @property
    def obstacle(self) -> str | None:
        """Why q cannot follow the prior under the dual method."""
        if self.priors:
            return "its prior depends on another latent"
        if not self.is_learnt:
            return "its prior has no learnable parameter"
        return "a diagonal q cannot follow a correlated prior" if self.guide.diagonal else None

    def carry(self, q: Dense, old: Mapping[str, Any], new: Mapping[str, Any]) -> Dense:
        """q with the same sites under the new parameters."""
        before, after = (self._build(self._read(params)) for params in (old, new))
        return tangents.followed(q, Inducing.of(*before), _factored(*after, is_inverted=True))

    def _declare(self, path: str) -> Any:
        name, (value, constraint) = f"{self.name}.{path}", self._free[path]
        if (fn := self.priors.get(path)) is None:
            return numpyro.param(name, value, constraint=constraint)
        return numpyro.sample(name, fn.expand(value.shape[: value.ndim - fn.event_dim]).to_event())

    def _read(self, params: Mapping[str, Any]) -> dict[str, Any]:
        return {path: params[f"{self.name}.{path}"] for path in self._free}

    def _build(self, values: Mapping[str, Any]) -> tuple[Any, Array]:
        prior = with_hyperparameters(self.prior, values.__getitem__)
        return prior, values.get(INDUCING_INPUTS, self.inducing_inputs)

    def _marginals(self, values: Mapping[str, Any], q: Any, x: Array) -> tuple[Array, Array]:
        f = self._function(values, q.mean, q, is_differentiated=False)(x)
        return f.mean, f.variance

    def _function(
        self, values: Mapping[str, Any], v: Array, q: Any, is_differentiated: bool
    ) -> Callable[[Any], Values]:
        """f given v, or with q's spread about v; maybe with quick derivatives by `values`."""
        prior, inputs = self._build(values)
        is_quick = is_differentiated and isinstance(q, Dense)
        factored, v = _factored(prior, inputs, is_quick), v.reshape(-1, len(inputs))

        def moments(x: Array) -> tuple[Array, Array]:
            rows = row_moments(prior, inputs, x)
            projection = Projection.of(factored.inducing, rows)
            if is_quick:
                mean, variance = tangents.marginals(factored, rows, projection, Dense(v, q.root))
            elif isinstance(q, Dense):
                mean, variance = projection.marginals(Dense(v, q.root))
            else:
                mean = projection.offset + v @ projection.design
                variance = jnp.broadcast_to(projection.residual, mean.shape)
                if isinstance(q, Diagonal):
                    variance += q.scale.reshape(v.shape) ** 2 @ projection.design**2
            shape = (len(x), *self.guide.shape[:-1])
            return mean.T.reshape(shape), variance.T.reshape(shape)

        def f(x: Any) -> Values:
            x = as_rows(x, inputs, f"The GP '{self.name}'").astype(float)
            mean, variance = chunks.map_over_chunks(moments, x, self._chunk_rows)
            return Values(self.name, mean, variance, q is not None)

        return f


def _factored(prior: Any, inducing_inputs: Array, is_inverted: bool) -> tangents.Factored:
    mean, gram = inducing_moments(prior, inducing_inputs)
    inducing = Inducing(mean, linalg.cholesky(gram))
    return tangents.Factored(mean, gram, inducing.inverted() if is_inverted else inducing)
