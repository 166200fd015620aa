"""A GPJax prior's parameters as NumPyro sites, named by their path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import paramax
from gpjax import mean_functions, parameters
from jax import Array
from numpyro.distributions import constraints


class Hyperparameter(NamedTuple):
    value: Array
    constraint: constraints.Constraint


def find_hyperparameters(prior: Any) -> dict[str, Hyperparameter]:
    """Those that are not frozen, by paths such as "kernel.lengthscale"."""
    leaves = jax.tree.flatten_with_path(prior, is_leaf=_is_whole)[0]
    return {
        _name(path): Hyperparameter(paramax.unwrap(leaf), _constraint(leaf))
        for path, leaf in leaves
        if _is_free(leaf)
    }


def with_hyperparameters(prior: Any, value_of: Callable[[str], Any]) -> Any:
    return jax.tree.map_with_path(
        lambda path, leaf: value_of(_name(path)) if _is_free(leaf) else paramax.unwrap(leaf),
        prior,
        is_leaf=_is_whole,
    )


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_whole(node: Any) -> bool:
    return isinstance(node, paramax.AbstractUnwrappable | mean_functions.Zero)


def _is_free(leaf: Any) -> bool:
    if isinstance(leaf, mean_functions.Zero):
        return False
    # `paramax.non_trainable` wraps the array inside a parameter.
    inner = jax.tree.leaves(leaf, is_leaf=lambda node: isinstance(node, paramax.NonTrainable))
    return any(map(eqx.is_inexact_array, inner))


def _constraint(leaf: Any) -> constraints.Constraint:
    if isinstance(leaf, parameters.PositiveReal | parameters.NonNegativeReal):
        return constraints.softplus_positive
    if isinstance(leaf, parameters.SigmoidBounded):
        return constraints.interval(leaf.low, leaf.high)
    if isinstance(leaf, parameters.Real) or eqx.is_array(leaf):
        return constraints.real
    raise TypeError(
        f"SparseGP cannot learn a {type(leaf).__name__}: freeze it with paramax.non_trainable."
    )
