"""GPyTorch's whitened natural-gradient SVGP in float64, from GPJax's starting values.

It is a script, so that PyTorch may have an interpreter of its own. It reads the problem that
`density.py` saves, and prints the steps, seconds and held-out density at each checkpoint.
"""

import json
import sys
import time

import gpytorch
import numpy as np
import torch


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, inducing_inputs):
        q = gpytorch.variational.NaturalVariationalDistribution(len(inducing_inputs))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing_inputs, q))
        self.kernel = gpytorch.kernels.ScaleKernel(
            gpytorch.kernels.RBFKernel(ard_num_dims=inducing_inputs.shape[1])
        ).initialize(**{"outputscale": 1.0, "base_kernel.lengthscale": 1.0})

    def forward(self, inputs):
        mean = torch.zeros(len(inputs))
        return gpytorch.distributions.MultivariateNormal(mean, self.kernel(inputs))


def checkpoints(problem):
    x, y, test_x, test_y = (torch.tensor(problem[name]) for name in ("x", "y", "test_x", "test_y"))
    natural_rate, adam_rate = problem["rates"].tolist()
    batch, marks = int(problem["batch"]), problem["checkpoints"].tolist()
    model = Model(x[: int(problem["inducing"])])
    if problem["is_binary"]:
        likelihood = gpytorch.likelihoods.BernoulliLikelihood()
    else:
        likelihood = gpytorch.likelihoods.GaussianLikelihood().initialize(noise=1)
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, len(y))
    optimisers = (
        gpytorch.optim.NGD(model.variational_parameters(), len(y), lr=natural_rate),
        torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()], adam_rate),
    )
    seconds = 0.0
    for step in range(1, marks[-1] + 1):
        began, rows = time.perf_counter(), torch.randint(len(y), (batch,))
        (-elbo(model(x[rows]), y[rows])).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        seconds += time.perf_counter() - began
        if step in marks:
            with torch.no_grad():
                density = likelihood.log_marginal(test_y, model(test_x)).mean().item()
            yield step, seconds, density


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    print(json.dumps(list(checkpoints(np.load(sys.argv[1])))))
