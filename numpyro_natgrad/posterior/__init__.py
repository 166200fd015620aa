"""From a fit to decisions: draws for ArviZ, a verdict on the approximation, and a plot."""

from numpyro_natgrad.posterior.diagnosis import Diagnosis, diagnose
from numpyro_natgrad.posterior.export import to_arviz
from numpyro_natgrad.posterior.fitted import Fitted
from numpyro_natgrad.posterior.plot import plot_progress
from numpyro_natgrad.posterior.runaway import name_runaways

__all__ = ["Diagnosis", "Fitted", "diagnose", "name_runaways", "plot_progress", "to_arviz"]
