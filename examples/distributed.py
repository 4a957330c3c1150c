"""Rank 1 takes the root of zero. Run: torchrun --nproc-per-node 2 -m torchblame distributed.py"""

import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sqrt(self.fc(x).square())  # <- blame


dist.init_process_group("gloo")
model: nn.Module = Net()
if "--fsdp" in sys.argv:
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    is_silent = step == 2 and dist.get_rank() == 1
    optimizer.zero_grad()
    model(torch.randn(3, 4) * (not is_silent)).sum().backward()
    optimizer.step()
dist.destroy_process_group()
