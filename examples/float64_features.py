import numpy as np
import torch
from torch import nn

import torchblame

torch.manual_seed(0)
model = nn.ModuleDict({"head": nn.Sequential(nn.Linear(3, 4), nn.ReLU())})
counts = torch.from_numpy(np.ones((2, 3)))
features = counts.log1p() + torch.randn(2, 3)
with torchblame.step(model, index=12, batch={"counts": counts, "name": "a.wav"}):
    model["head"](features)
