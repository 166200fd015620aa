"""Rule objects for `NatGradSVI(..., rule=)`, and what a rule of your own returns."""

from numpyro_natgrad.core.moves import from_covariance, from_precision
from numpyro_natgrad.core.rules import (
    Backoff,
    Custom,
    MirrorNatural,
    Projected,
    Proximal,
    Retraction,
    Rule,
    Unconstrained,
)

__all__ = [
    "Backoff",
    "Custom",
    "MirrorNatural",
    "Projected",
    "Proximal",
    "Retraction",
    "Rule",
    "Unconstrained",
    "from_covariance",
    "from_precision",
]
