"""Sparse variational Gaussian processes, with GPJax's kernels, mean functions and likelihoods."""

from numpyro_natgrad.gp.fit import fit_natgrads
from numpyro_natgrad.gp.guides import autoguide
from numpyro_natgrad.gp.observation import observe
from numpyro_natgrad.gp.prediction import predict
from numpyro_natgrad.gp.sparse import SparseGP

__all__ = ["SparseGP", "autoguide", "fit_natgrads", "observe", "predict"]
