"""Trains two stages on two ranks with the 1F1B schedule of torch.distributed.pipelining."""

import torch
import torch.distributed as dist
from common import checksum
from common.ranks import run_on_ranks, show_each_rank
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

WIDTH = 64


def main():
    layers = nn.Sequential(nn.Linear(WIDTH, 1024), nn.GELU(), nn.Linear(1024, WIDTH))
    stage = PipelineStage(layers, dist.get_rank(), dist.get_world_size(), torch.device("cpu"))
    schedule = Schedule1F1B(stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(layers.parameters(), lr=1e-3)
    losses = []
    for _ in range(40):
        points = torch.randn(1024, WIDTH)
        optimizer.zero_grad()
        if stage.is_first:
            schedule.step(points)
        else:
            microbatch_losses = []
            schedule.step(target=points.sin(), losses=microbatch_losses)
            losses.append(torch.stack(microbatch_losses).mean().item())
        optimizer.step()
    show_each_rank("losses", losses, "weights", checksum(layers.parameters()))


if __name__ == "__main__":
    run_on_ranks(main, 2)
