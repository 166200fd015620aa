"""From a model, a guide and data to a point where a fit can start, or to the reason it cannot."""

from numpyro_natgrad.startup.captures import captured
from numpyro_natgrad.startup.explain import explain_bad_start
from numpyro_natgrad.startup.initial import Start, initial_values
from numpyro_natgrad.startup.inputs import Inputs
from numpyro_natgrad.startup.prototype import set_up_guide
from numpyro_natgrad.startup.site_checks import StartError

__all__ = [
    "Inputs",
    "Start",
    "StartError",
    "captured",
    "explain_bad_start",
    "initial_values",
    "set_up_guide",
]
