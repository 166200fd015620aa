"""`AutoHierarchicalNormal`, the guide for grouped models."""

from numpyro_natgrad.grouped.guide import AutoHierarchicalNormal

__all__ = ["AutoHierarchicalNormal"]
