"""A gate that overflows as its temperature is annealed. Run: python -m torchblame overflow.py"""

import torch
from torch import Tensor, nn


class Gate(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score, self.temperature = nn.Linear(16, 16), 1.0

    def forward(self, x: Tensor) -> Tensor:
        weights = torch.exp(self.score(x) / self.temperature)
        return x * weights / weights.sum(dim=1, keepdim=True)


torch.manual_seed(0)
gate = Gate()
model = nn.ModuleDict({"encoder": nn.Sequential(nn.Linear(8, 16), gate, nn.Linear(16, 1))})
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
x = torch.randn(32, 8)
for _ in range(30):
    gate.temperature *= 0.8
    loss = (model["encoder"](x) - 2).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
