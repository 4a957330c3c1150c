import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.zero_grad()
    optimizer.step()
