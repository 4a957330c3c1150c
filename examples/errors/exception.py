import torch
from torch import nn

import torchblame

torch.manual_seed(0)
model = nn.ModuleDict({"head": nn.Sequential(nn.Embedding(10, 4), nn.Linear(5, 1))})
ids = torch.tensor([3, 7])
with torchblame.step(model, index=12, batch={"ids": ids, "name": "a.wav"}):
    model["head"](ids)
