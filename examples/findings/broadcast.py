import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
x, prices = torch.randn(8, 4), torch.randn(8)
loss = (model(x) - prices).square().mean()
loss.backward()
