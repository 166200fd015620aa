"""Draw rules.png: `python docs/images/rules.py`. Needs matplotlib."""

from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

from numpyro_natgrad.core.estimators import Estimate
from numpyro_natgrad.core.proposal import Proposal
from numpyro_natgrad.core.rules import NAMED, Projected, as_rule
from numpyro_natgrad.geometry import Diagonal
from numpyro_natgrad.geometry.product import Product

STEP_SIZE, STEPS, START = 0.7, 20, (6.0, 2.5)
FLOOR = 0.1  # with its default floor, the projected step leaves the picture
NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(200)


def loss(mean, sd):
    """The negative ELBO of N(mean, sd²) for Student's t with 7 degrees of freedom."""
    z = mean[..., None] + sd[..., None] * NODES
    return 4 * jnp.log1p(z**2 / 7) @ WEIGHTS / WEIGHTS.sum() - jnp.log(sd)


@partial(jax.jit, static_argnums=0)
def step(rule, block):
    value, (by_mean, by_sd) = jax.value_and_grad(lambda b: loss(*b).sum())(block)
    slope, curvature = block.scale * by_mean, 1 + block.scale * by_sd
    estimate = Estimate(value, slope, (curvature,), True, None, None)
    q = Product((block,), (1.0,))
    proposal = Proposal(q, estimate, slope, [STEP_SIZE], [False], rule, False)
    return proposal.search(lambda new: loss(*new.blocks[0]).sum(), jnp.array(False))


def main():
    jax.config.update("jax_enable_x64", True)
    means, sds = np.meshgrid(np.linspace(-16, 8, 121), np.geomspace(0.3, 12, 150))
    losses = np.asarray(loss(means, sds))
    figure, axes = plt.subplots(2, 3, figsize=(10, 6), sharex=True, sharey=True, layout="tight")
    names = [name for name in NAMED if name != "mirror_expectation"]
    for name, ax in zip(names, axes.flat, strict=True):
        rule = Projected(FLOOR) if name == "projected" else as_rule(name)
        path, shortened = [Diagonal(*jnp.array(START)[:, None])], 0
        for _ in range(STEPS):
            found = step(rule, path[-1])
            path.append(found.blocks[0])
            shortened += int(found.share < 1)
        ax.contour(means, sds, losses - losses.min(), np.geomspace(0.1, 12, 12), colors="0.85")
        ax.plot(*np.array(path)[..., 0].T, "o-", markersize=3)
        ax.plot(*START, "ks", means.flat[losses.argmin()], sds.flat[losses.argmin()], "r*")
        ax.set(title=f"{name} ({shortened} shortened)", xlabel="mean", ylabel="sd", yscale="log")
        ax.set(xlim=(means.min(), means.max()), ylim=(sds.min(), sds.max()))
        ax.set_yticks([0.3, 1, 3, 10], ["0.3", "1", "3", "10"])
        ax.minorticks_off()
        ax.label_outer()
    figure.savefig(Path(__file__).with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main()
