"""Find a guide's Gaussian sites and bind them to its parameters."""

from numpyro_natgrad.reading.binding import Binding, Rows
from numpyro_natgrad.reading.priors import Following, find_following
from numpyro_natgrad.reading.reader import read_guide

__all__ = ["Binding", "Following", "Rows", "find_following", "read_guide"]
