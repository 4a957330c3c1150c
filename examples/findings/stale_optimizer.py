import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"trunk": nn.Linear(4, 4), "head": nn.Linear(4, 1000)})
optimizer = torch.optim.Adam(model.parameters())
model["head"] = nn.Linear(4, 3)
for _ in range(20):
    loss = model["head"](model["trunk"](torch.randn(8, 4))).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
