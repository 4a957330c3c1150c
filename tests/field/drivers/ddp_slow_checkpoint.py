"""Trains with DDP and workers, validates, and waits for a checkpoint that takes some seconds."""

import time

import torch
import torch.distributed as dist
from common import checksum, clusters, descend
from common.ranks import run_on_ranks, show_each_rank
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main():
    layers = nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 5)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    rows = TensorDataset(*clusters(2048, 32, 5))
    sampler = DistributedSampler(rows)
    loader = DataLoader(rows, 32, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    losses = []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        model.train()
        losses += [descend(optimizer, nn.functional.cross_entropy(model(x), y)) for x, y in loader]
        model.eval()
        with torch.no_grad():
            losses.append(nn.functional.cross_entropy(model(rows[:][0]), rows[:][1]).item())
        if dist.get_rank() == 0 and epoch == 1:
            time.sleep(5)
        dist.barrier()
    show_each_rank("losses", losses, "weights", checksum(model.parameters()))


if __name__ == "__main__":
    run_on_ranks(main, 2)
