"""The named rules: ways to keep a step inside the cone of positive-definite precisions.

They follow Wu Lin's survey, "Handling parameter constraints of exponential family in
natural-gradient methods". The equations are in the current Gaussian's own coordinates, where it
is N(0, I), g = ∂ℓ/∂m and G = 2 ∂ℓ/∂S. The new one is N(m′, S′), with precision P′.
"""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_natgrad.core import moves
from numpyro_natgrad.geometry import Block, Dense, linalg
from numpyro_natgrad.geometry.linalg import Move


class Rule(ABC):
    """How a step stays inside the cone of positive-definite precisions.

    A move that is not finite is tried again at `factor` times the step size, up to `count` times.
    """

    factor: float
    count: int

    @abstractmethod
    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        """The move for stacks of g and H = G + I; NaN where it would leave the cone."""

    def step(self, block: Block, slope: Array, curvature: Any, size: Array) -> Block:
        """The block after the move."""
        return block.step(slope, curvature, partial(self.move, size=size), size)


class _AlwaysInside(Rule):
    factor, count = 0.5, 0


@dataclass(frozen=True)
class _BacksOff(Rule):
    factor: float = 0.5
    count: int = 5

    def __post_init__(self) -> None:
        _settle(self, "factor", float, lambda x: 0 < x < 1, "a number between 0 and 1")
        _settle(self, "count", operator.index, lambda x: x >= 0, "an integer, 0 or more")


@dataclass(frozen=True)
class Backoff(_BacksOff):
    """The natural step P′ = I + αG, P′m′ = −αg, with α shrunk until P′ is positive definite.

    This is also mirror descent on the expectation parameters (Salimbeni, Eleftheriadis and
    Hensman 2018), which has no minimiser outside the cone.

    :param factor: multiplies α at each retry.
    :param count: the most retries; if the last fails too, the step is skipped.
    :param jitter: added to the diagonal of the new precision, and then of the new covariance, in
        the guide's coordinates, as GPJax's `map_jitter` is. For dense Gaussians only.
    """

    jitter: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _settle(self, "jitter", float, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")

    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        return moves.from_natural(-size * slope, moves.stepped_precision(curvature, size))

    def step(self, block: Block, slope: Array, curvature: Any, size: Array) -> Block:
        if not self.jitter:
            return super().step(block, slope, curvature, size)
        if not isinstance(block, Dense):
            raise ValueError("Backoff's jitter is for dense Gaussians only. Leave it at 0.")
        # Precision × mean stays as it is, so the jitter also draws the mean towards zero.
        move = moves.from_natural(
            -size * slope - self.jitter * block.pull(block.mean),
            moves.stepped_precision(curvature, size) + self.jitter * block.root.mT @ block.root,
        )
        root = block.root @ move.root
        covariance = root @ root.mT + self.jitter * linalg.identity_like(root)
        return Dense(block.mean + block.colour(move.mean), linalg.cholesky(covariance))


@dataclass(frozen=True)
class Projected(_AlwaysInside):
    """The natural step, then the nearest point of the cone in the Fisher metric.

    P′ is I + αG with its eigenvalues clipped, and P′m′ = −αg.

    :param floor: the least eigenvalue of P′, so a variance grows at most 1 / floor times a step.
    """

    floor: float = 1e-6

    def __post_init__(self) -> None:
        _settle(self, "floor", float, lambda x: 0 < x < 1, "a number between 0 and 1")

    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        return moves.spectral_move(
            slope, curvature, size, lambda values: jnp.sqrt(jnp.maximum(values, self.floor))
        )


@dataclass(frozen=True)
class Proximal(_BacksOff):
    """Minimise the loss, linearised in the natural parameters, plus KL(q′‖q) / α.

    S′ − S′² = αG + α²(P′ggᵀ + ggᵀP′) and m′ = −αP′g. The objective is unbounded below, so this
    is the local minimum nearest q. Where there is none it backs off, as `Backoff` does.
    """

    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        return moves.proximal_move(slope, curvature, size)


@dataclass(frozen=True)
class MirrorNatural(_BacksOff):
    """Minimise the loss, linearised in the natural parameters, plus KL(q‖q′) / α.

    m′ = −αg and S′ = I − αG − α²ggᵀ. Outside the cone it backs off, as `Backoff` does.
    """

    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        mean = -size * slope
        second_moment = moves.stepped_precision(curvature, -size)
        return moves.from_covariance(mean, second_moment - mean[..., :, None] * mean[..., None, :])


@dataclass(frozen=True)
class Retraction(_AlwaysInside):
    """The Riemannian step P′ = I + αG + α²G²/2, P′m′ = −αg (Lin, Schmidt and Khan 2020)."""

    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        # P′ = (I + (I + αG)²) / 2, and hypot takes its root without overflow.
        return moves.spectral_move(slope, curvature, size, lambda p: jnp.hypot(1, p) / 2**0.5)


@dataclass(frozen=True)
class Unconstrained(_AlwaysInside):
    """The tangent (−αg, δS = −αG), followed in the mean and a Cholesky factor with log diagonal.

    The factor is the one in the guide's coordinates, so an affine change of them changes the step.
    """

    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        identity = linalg.identity_like(curvature)
        return Move(-size * slope, moves.log_cholesky_step(identity, curvature, size))

    def step(self, block: Block, slope: Array, curvature: Any, size: Array) -> Block:
        # The local move is the same only if the block's own factor is diagonal.
        if not isinstance(block, Dense):
            return super().step(block, slope, curvature, size)
        mean = block.mean - size * block.colour(slope)
        return Dense(mean, moves.log_cholesky_step(block.root, curvature, size))


@dataclass(frozen=True)
class _Function:
    """A base that puts the function before the settings that have defaults."""

    function: Callable[[Array, Array, Array], Move]


@dataclass(frozen=True)
class Custom(_BacksOff, _Function):
    """A rule of your own. Outside the cone it backs off, as `Backoff` does.

    :param function: takes one Gaussian's g of shape (n,), G of shape (n, n) and α, and returns
        `from_precision(m′, P′)` or `from_covariance(m′, S′)`. A diagonal guide has n = 1.
    """

    def move(self, slope: Array, curvature: Array, size: Array) -> Move:
        excess = curvature - linalg.identity_like(curvature)
        move = jax.vmap(lambda g, G: self.function(g, G, size))(slope, excess)
        if not isinstance(move, Move) or tuple(map(jnp.shape, move)) != (slope.shape, excess.shape):
            raise TypeError(
                "A rule's function must return from_precision(mean, precision) or "
                "from_covariance(mean, covariance), with the shapes of g and G."
            )
        return move


NAMED: dict[str, Callable[[], Rule]] = {
    "backoff": Backoff,
    "mirror_expectation": Backoff,
    "projected": Projected,
    "proximal": Proximal,
    "mirror_natural": MirrorNatural,
    "retraction": Retraction,
    "unconstrained": Unconstrained,
}


def as_rule(rule: Rule | str | None) -> Rule | None:
    """The rule that a `rule=` argument stands for. None is the default rule."""
    if rule is None or isinstance(rule, Rule):
        return rule
    if not isinstance(rule, str):
        raise TypeError(
            "rule must be a name, None or an object from numpyro_natgrad.rules, such as Backoff() "
            f"or Custom(function); got {rule!r}."
        )
    if rule not in NAMED:
        raise ValueError(f"There is no rule named {rule!r}. The rules are: {', '.join(NAMED)}.")
    return NAMED[rule]()


def _settle(rule: Rule, name: str, convert: Callable, is_valid: Callable, wanted: str) -> None:
    """Check a setting, and store it as a Python number so that the rule can be hashed."""
    given = getattr(rule, name)
    message = f"{type(rule).__name__}'s {name} must be {wanted}; got {given!r}."
    try:
        value = convert(given)
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if not is_valid(value):
        raise ValueError(message)
    object.__setattr__(rule, name, value)
