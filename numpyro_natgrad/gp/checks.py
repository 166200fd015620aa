"""Refuse arguments that would give a wrong model, and say where the fault is."""

import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpjax import Dataset
from gpjax.natural_gradients import variational_coordinates
from gpjax.parameters import val
from jax import Array
from jax.core import Tracer

from numpyro_natgrad.gp.families import is_frozen


def check_model(model: Any) -> None:
    if any(map(is_frozen, jax.tree.leaves(variational_coordinates(model)(model), is_frozen))):
        raise ValueError(
            "Natural steps move all of q, but part of it is wrapped in paramax.non_trainable. "
            "Drop the wrapper, or use gpjax.fit."
        )
    if (count := getattr(model.model.likelihood, "num_latent_functions", 1)) > 1:
        raise ValueError(
            f"fit_natgrads supports one latent function only, but the likelihood has {count}."
        )


def check_settings(optim: Any, verbose: Any, batch_size: Any, **counts: Any) -> None:
    if not isinstance(optim, optax.GradientTransformation):
        raise TypeError(f"optim must be an optax.GradientTransformation; got {optim!r}.")
    if not isinstance(verbose, bool):
        raise TypeError(f"verbose must be True or False; got {verbose!r}.")
    for name, count in (counts | {"batch_size": batch_size}).items():
        if not isinstance(count, numbers.Integral):
            raise TypeError(f"{name} must be an integer; got {count!r}.")
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{name} must be positive; got {count}.")
    if batch_size < 1 and batch_size != -1:
        raise ValueError(f"batch_size must be positive, or -1 for all rows; got {batch_size}.")


def check_data(model: Any, data: Any) -> None:
    if not isinstance(data, Dataset):
        raise TypeError(f"train_data must be a gpjax.Dataset; got {type(data).__name__}.")
    if data.X is None or data.y is None or not data.n:
        raise ValueError("train_data must have X and y, with at least one row.")
    if data.y.shape[1] != 1:
        raise ValueError(
            f"train_data.y has shape {data.y.shape}, but the model has one output, "
            f"so it must have shape {(data.n, 1)}."
        )
    if (shape := val(model.inducing_inputs).shape)[1:] != data.X.shape[1:]:
        raise ValueError(
            f"The inducing inputs have shape {shape}, but train_data.X has shape {data.X.shape}."
        )
    likelihood = model.model.likelihood
    _check_rows("X", data.X, _is_finite(data.X), "is not finite")
    _check_rows("y", data.y, _is_finite(data.y), "is not finite")
    cause = f"is outside the support of the {type(likelihood).__name__} likelihood"
    _check_rows("y", data.y, _is_supported(likelihood, data.y), cause)


def as_rows(inputs: Any, inducing_inputs: Array | None = None, gp: str = "The GP") -> Array:
    """The inputs as a matrix, which must have the inducing inputs' columns."""
    with jax.ensure_compile_time_eval():
        rows = jnp.asarray(inputs)
        rows = rows[:, None] if rows.ndim == 1 else rows
    if inducing_inputs is not None and rows.shape[1:] != inducing_inputs.shape[1:]:
        raise ValueError(
            f"{gp} has inducing inputs of shape {inducing_inputs.shape}, but was given inputs of "
            f"shape {rows.shape}."
        )
    return rows


@jax.jit
def _is_finite(values: Array) -> Array:
    return jnp.isfinite(values).all(1)


@eqx.filter_jit
def _is_supported(likelihood: Any, y: Array) -> Array:
    support = likelihood.link_function(jnp.zeros(1)).support
    # A support that moves with f, as an extreme-value distribution's does, rules out no value.
    may_move = any(isinstance(bound, Tracer) for bound in jax.tree.leaves(support))
    return support(y).reshape(len(y), -1).all(1) | (may_move and not support.is_discrete)


def _check_rows(name: str, values: Array, is_good: Array, cause: str) -> None:
    if not isinstance(is_good, Tracer) and not np.asarray(is_good).all():
        row = np.asarray(is_good).argmin()
        raise ValueError(f"train_data.{name} {cause} in row {row}: {np.asarray(values)[row]}.")
