"""Find a guide's Gaussian sites and bind them to its parameters."""

from numpyro_natgrad.reading.binding import Binding, Rows
from numpyro_natgrad.reading.reader import read_guide

__all__ = ["Binding", "Rows", "read_guide"]
