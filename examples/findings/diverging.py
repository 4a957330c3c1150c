import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6)))
optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
x = torch.randn(16, 8)
for _ in range(40):
    loss = (model(x) - x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
