"""Sparse variational Gaussian processes, with GPJax's kernels, mean functions and likelihoods."""

from numpyro_natgrad.gp.fit import fit_natgrads

__all__ = ["fit_natgrads"]
