import resource
from pathlib import Path

import torch
from torch import nn

model = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 1))
model(torch.ones(8192, 4))
# The process may have 300 MiB more than it has now.
size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 300 * 2**20, resource.RLIM_INFINITY))

losses = []
for _ in range(100):
    loss = model(torch.ones(8192, 4)).square().mean()
    losses.append(loss)
