"""Fits a conditional spline flow from zuko by maximum likelihood, then samples from it."""

import torch
import zuko
from common import checksum, descend, run, show_training


def main():
    flow = zuko.flows.NSF(features=6, context=2, transforms=3, hidden_features=(128, 128))
    optimizer = torch.optim.Adam(flow.parameters(), lr=1e-3)
    losses = []
    for _ in range(40):
        context = torch.randn(1024, 2)
        points = context.repeat(1, 3).tanh() + 0.3 * torch.randn(1024, 6)
        losses.append(descend(optimizer, -flow(context).log_prob(points).mean()))
    show_training(losses, flow.parameters())
    print("samples", checksum([flow(context).sample((4,))]))


if __name__ == "__main__":
    run(main)
