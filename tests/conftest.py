import jax

jax.config.update("jax_enable_x64", True)
# The problems are so small that compiling is nearly all of their time.
jax.config.update("jax_disable_most_optimizations", True)
