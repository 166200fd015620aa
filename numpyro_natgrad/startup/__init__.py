"""From a model, a guide and data to a point where a fit can start, or to the reason it cannot."""

from numpyro_natgrad.startup.captures import captured
from numpyro_natgrad.startup.explain import find_fault
from numpyro_natgrad.startup.initial import initial_values
from numpyro_natgrad.startup.inputs import Inputs
from numpyro_natgrad.startup.prototype import set_up_guide
from numpyro_natgrad.startup.site_checks import StartError

__all__ = [
    "Inputs",
    "StartError",
    "captured",
    "find_fault",
    "initial_values",
    "set_up_guide",
]
