"""`fit_natgrads` and `SparseGP` against GPJax and GPyTorch: python -m benchmarks.gp"""
