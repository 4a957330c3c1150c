"""Maximises a function with BoTorch, which fits a Gaussian process anew for each pair of points."""

import torch
from botorch.acquisition import qLogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from common import checksum, run, show_training
from gpytorch.mlls import ExactMarginalLogLikelihood

DIMENSIONS = 4


def measure(points):
    heights = (5 * points).sin().sum(dim=-1, keepdim=True)
    return heights + 0.05 * torch.randn_like(heights)


def main():
    bounds = torch.tensor([[0.0] * DIMENSIONS, [1.0] * DIMENSIONS], dtype=torch.float64)
    points = torch.rand(256, DIMENSIONS, dtype=torch.float64)
    heights = measure(points)
    improvements = []
    for _ in range(3):
        model = SingleTaskGP(points, heights)
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        acquisition = qLogExpectedImprovement(model, best_f=heights.max())
        candidates, improvement = optimize_acqf(
            acquisition, bounds, q=2, num_restarts=4, raw_samples=128, options={"maxiter": 30}
        )
        points, heights = torch.cat([points, candidates]), torch.cat([heights, measure(candidates)])
        improvements.append(improvement.item())
    show_training(improvements, model.parameters())
    print("points", checksum([points]))


if __name__ == "__main__":
    run(main)
