import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    predicted = model(torch.randn(8, 4)).argmax(1)
    loss = (predicted != 0).float().mean().requires_grad_()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
