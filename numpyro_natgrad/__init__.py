"""Natural-gradient variational inference for NumPyro, with nothing to tune."""

from numpyro_natgrad import rules
from numpyro_natgrad.grouped import AutoHierarchicalNormal
from numpyro_natgrad.report import ConvergenceWarning
from numpyro_natgrad.svi import NatGradSVI

__all__ = ["AutoHierarchicalNormal", "ConvergenceWarning", "NatGradSVI", "rules"]
