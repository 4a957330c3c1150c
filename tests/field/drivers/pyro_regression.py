"""Fits a Bayesian logistic regression with Pyro, by variational inference and then by NUTS."""

import pyro
import pyro.distributions as dist
import torch
from common import checksum, clusters, run, show_training
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal


def regression(points, labels, batch_size=None):
    spread = pyro.sample("spread", dist.HalfNormal(1.0))
    slopes = pyro.sample("slopes", dist.Normal(torch.zeros(points.shape[1]), spread).to_event(1))
    with pyro.plate("rows", len(points), subsample_size=batch_size) as rows:
        pyro.sample("label", dist.Bernoulli(logits=points[rows] @ slopes), obs=labels[rows].float())


def main():
    points, labels = clusters(16384, 64, 2)
    inference = SVI(
        regression, AutoNormal(regression), pyro.optim.ClippedAdam({"lr": 0.02}), Trace_ELBO()
    )
    losses = [inference.step(points, labels, batch_size=4096) for _ in range(200)]
    show_training(losses, pyro.get_param_store().values())

    # The search for a step size diverges on purpose, and that is rightly logged.
    kernel = NUTS(regression, step_size=0.02, adapt_step_size=False, max_tree_depth=4)
    chain = MCMC(kernel, num_samples=20, disable_progbar=True)
    chain.run(points[:512, :8], labels[:512])
    print("posterior", checksum(chain.get_samples().values()))


if __name__ == "__main__":
    run(main)
