"""Fits a neural ODE to a damped rotation with an adaptive solver and the adjoint method."""

import torch
from common import descend, run, show_training
from torch import nn
from torchdiffeq import odeint, odeint_adjoint


class Velocity(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 256), nn.Tanh(), nn.Linear(256, 2))

    def forward(self, time, position):
        return self.layers(position)


def main():
    rotation = torch.tensor([[-0.2, 1.0], [-1.0, -0.2]])
    times = torch.linspace(0, 1, 4)
    model = Velocity()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(24):
        starts = torch.randn(512, 2)
        paths = odeint(lambda _, position: position @ rotation, starts, times, method="rk4")
        predicted = odeint_adjoint(model, starts, times, rtol=1e-3, atol=1e-4)
        losses.append(descend(optimizer, nn.functional.mse_loss(predicted, paths)))
    show_training(losses, model.parameters())


if __name__ == "__main__":
    run(main)
