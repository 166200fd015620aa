"""Predict from a GPJax variational family at any number of inputs."""

from functools import partial
from typing import Any

import equinox as eqx
import numpy as np
from gpjax.parameters import val
from jax import Array

from numpyro_natgrad.gp import chunks
from numpyro_natgrad.gp.checks import as_rows
from numpyro_natgrad.gp.families import family_of


def predict(model: Any, inputs: Any) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of f at each of the inputs, a chunk of them at a time.

    They are those of `model.predict(inputs)`, which would build the whole covariance matrix.

    :param model: a variational family, such as `fit_natgrads` returns.
    :param inputs: of shape (n, d), or (n,) if d is 1.
    """
    family_of(model)  # refuses any other model
    most = chunks.most_rows(model.num_inducing)
    return chunks.predict_in_chunks(partial(_marginals, model), inputs, most)


@eqx.filter_jit
def _marginals(model: Any, inputs: Array) -> tuple[Array, Array]:
    f = model.condition(None)(as_rows(inputs, val(model.inducing_inputs)), covariance="diagonal")
    return f.mean, f.variance
