"""The ways in which parameters spell a Gaussian. Every array here has a leading axis of rows."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular
from numpyro.distributions.util import cholesky_of_inverse

from numpyro_natgrad.geometry import Dense, Diagonal, LowRank
from numpyro_natgrad.reading.groups import SitesForm

# name: (function, on NumPy or JAX; inverse)
CURVES = {
    "identity": (lambda x, xp: x, lambda y: y),
    "exp": (lambda x, xp: xp.exp(x), jnp.log),
    "softplus": (lambda x, xp: xp.logaddexp(x, 0.0), lambda y: y + jnp.log(-jnp.expm1(-y))),
}


@dataclass(frozen=True)
class Link:
    """curve(parameter) + floor is the scale or, if `squared`, its square."""

    curve: str = "identity"
    squared: bool = False
    floor: float = 0.0

    def scale(self, parameter: Any, xp: ModuleType = jnp) -> Any:
        value = CURVES[self.curve][0](parameter, xp)
        if self.floor:
            value = value + self.floor
        return xp.sqrt(value) if self.squared else value

    def parameter(self, scale: Array) -> Array:
        value = scale**2 if self.squared else scale
        if self.floor:  # a scale that the guide cannot reach becomes the least that it can
            value = jnp.maximum(value - self.floor, self.floor * jnp.finfo(value.dtype).eps)
        return CURVES[self.curve][1](value)


@dataclass(frozen=True)
class DiagonalForm:
    link: Link

    def read(self, loc: Array, spread: Array) -> Diagonal:
        return Diagonal(loc, self.link.scale(spread))

    def write(self, block: Diagonal) -> tuple[Array, ...]:
        return block.mean, self.link.parameter(block.scale)


@dataclass(frozen=True)
class DenseForm:
    matrix: str  # MultivariateNormal's name for it

    def read(self, loc: Array, matrix: Array) -> Dense:
        if self.matrix == "covariance_matrix":
            return Dense(loc, jnp.linalg.cholesky(matrix))
        if self.matrix == "precision_matrix":
            return Dense(loc, cholesky_of_inverse(matrix))
        return Dense(loc, matrix)

    def write(self, block: Dense) -> tuple[Array, ...]:
        root = block.root
        if self.matrix == "covariance_matrix":
            return block.mean, root @ root.mT
        if self.matrix == "precision_matrix":
            identity = jnp.broadcast_to(jnp.eye(root.shape[-1]), root.shape)
            inverse = solve_triangular(root, identity, lower=True)
            return block.mean, inverse.mT @ inverse
        return block.mean, root


@dataclass(frozen=True)
class LowRankForm:
    link: Link
    relative: bool  # the guide multiplies its factor by the scale, as LowRank does

    def read(self, loc: Array, spread: Array, factor: Array) -> LowRank:
        scale = self.link.scale(spread)
        return LowRank(loc, scale, factor if self.relative else factor / scale[..., None])

    def write(self, block: LowRank) -> tuple[Array, ...]:
        factor = block.factor if self.relative else block.factor * block.scale[..., None]
        return block.mean, self.link.parameter(block.scale), factor


Form = DiagonalForm | DenseForm | LowRankForm | SitesForm
