import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"filters": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    bands = model["filters"](torch.randn(8, 4)).detach().numpy()
    loss = model["head"](torch.from_numpy(abs(bands))).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
