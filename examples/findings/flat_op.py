import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"encoder": nn.Linear(4, 2), "decoder": nn.Linear(2, 4)})
optimizer = torch.optim.Adam(model.parameters())
for _ in range(20):
    x = torch.randn(8, 4)
    code = model["encoder"](x).round()
    loss = nn.functional.mse_loss(model["decoder"](code), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
