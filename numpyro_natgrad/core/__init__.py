"""The natural step and its control, in plain JAX. Nothing here knows of NumPyro."""
