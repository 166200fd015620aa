"""Compare NatGradSVI with Adam and NUTS on real posteriors: `python -m benchmarks --help`."""
