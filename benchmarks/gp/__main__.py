"""Time per step, time to a held-out density and peak memory of the sparse GP fits."""

import argparse
import importlib.util
import sys

import jax

from benchmarks.gp import density, memory, steps


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gp", description=__doc__)
    parser.add_argument("--only", choices=["memory", "steps", "sparse", "density"])
    parser.add_argument(
        "--inducing", type=int, nargs="+", choices=steps.SIZES, default=list(steps.SIZES)
    )
    parser.add_argument(
        "--gpytorch-python",
        default=importlib.util.find_spec("gpytorch") and sys.executable,
        help="an interpreter that has GPyTorch; by default this one, if it does",
    )
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    # Memory comes first, since a child process starts with its parent's peak.
    parts = {
        "memory": memory.report,
        "steps": lambda: steps.against_gpjax(options.inducing),
        "sparse": lambda: steps.sparse_gp_against_fused(options.inducing),
        "density": lambda: density.report(options.gpytorch_python),
    }
    for name, part in parts.items():
        if options.only in (None, name):
            part()


if __name__ == "__main__":
    main()
