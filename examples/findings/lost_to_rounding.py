import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"norm": nn.RMSNorm(4)}).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
for _ in range(20):
    loss = model["norm"](torch.randn(8, 4).bfloat16()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
