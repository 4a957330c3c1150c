import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    penalty = model.weight.abs().sum().item()
    loss = model(torch.randn(8, 4)).square().mean() + 0.1 * penalty
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
