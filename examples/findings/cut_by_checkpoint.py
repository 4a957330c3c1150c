import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
model = nn.ModuleDict({"adapter": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    hidden = checkpoint(model["adapter"], torch.randn(8, 4), use_reentrant=True)
    loss = model["head"](hidden).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
