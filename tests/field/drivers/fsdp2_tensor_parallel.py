"""Trains residual MLP blocks with FSDP2 and tensor parallelism on a mesh of 2 by 2 ranks."""

import torch
from common import checksum, descend
from common.ranks import run_on_ranks, show_each_rank
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 8 * WIDTH)
        self.down = nn.Linear(8 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x)))


def main():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    with torch.device("meta"):
        model = nn.Sequential(Block(), Block())
    for block in model:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, mesh["tensor"], plan)
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    model.to_empty(device="cpu")
    for weight in model.parameters():
        nn.init.normal_(weight.detach().to_local(), std=0.05)
    model[0].up.bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    # The ranks that split a layer between them must see the same batches.
    generator = torch.Generator().manual_seed(mesh["data"].get_local_rank())
    losses = []
    for _ in range(20):
        points = torch.randn(1024, WIDTH, generator=generator)
        losses.append(descend(optimizer, nn.functional.mse_loss(model(points), points.sin())))
    weights = checksum(weight.full_tensor() for weight in model.parameters())
    show_each_rank("losses", losses, "weights", weights)


if __name__ == "__main__":
    run_on_ranks(main, 4)
