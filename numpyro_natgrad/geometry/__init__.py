"""Gaussian families behind one interface.

A block is a stack of independent Gaussians z = mean + Aε, one a row. ε are its local
coordinates. Every family has:

- `width`: how many directions a row needs to learn its shape.
- `colour(ε)` = Aε, `pull(∇)` = Aᵀ∇, and `push`, the inverse of `pull`.
- `log_det()` of A by row; `sd()` and `conditional_sd()` by coordinate.
- `curvature(left, right, offset)`: the part of leftᵀright + offset·I that the family can use.
  This is H = E[∇²h] in local coordinates. `curvature_from(gradient)` is the same for a loss
  that has been differentiated with respect to the block's fields.
- `excess(H)`: the natural gradient G = H − I, in coordinates where the Fisher metric is ½‖·‖².
- `distance(other)`: the KL divergence that the change of covariance makes, to second order.
- `step(g, H, mover, size)`: the block after a rule's move. `scaled(c)` multiplies A by c.
"""

from numpyro_natgrad.geometry.dense import Dense
from numpyro_natgrad.geometry.diagonal import Diagonal
from numpyro_natgrad.geometry.lowrank import LowRank
from numpyro_natgrad.geometry.sites import Sites

Block = Dense | Diagonal | LowRank | Sites

__all__ = ["Block", "Dense", "Diagonal", "LowRank", "Sites"]
