"""Trains a classifier with Opacus: Poisson batches, clipped gradients of each sample, and noise."""

import torch
from common import clusters, descend, run, show_training
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def main():
    model = nn.Sequential(nn.Linear(128, 128), nn.GroupNorm(4, 128), nn.ReLU(), nn.Linear(128, 10))
    engine = PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9),
        data_loader=DataLoader(TensorDataset(*clusters(9600, 128, 10)), batch_size=96),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    losses = [
        descend(optimizer, nn.functional.cross_entropy(model(points), labels))
        for _ in range(2)
        for points, labels in loader
    ]
    show_training(losses, model.parameters())
    print("epsilon", engine.get_epsilon(delta=1e-5))


if __name__ == "__main__":
    run(main)
