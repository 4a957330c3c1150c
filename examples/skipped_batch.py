import os
import tempfile
from datetime import timedelta

import torch
from torch import distributed, nn
from torch.multiprocessing.spawn import start_processes


def work(rank: int, store: str) -> None:
    limit = timedelta(seconds=15)
    distributed.init_process_group("gloo", f"file://{store}", limit, world_size=2, rank=rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 2))
    for step in range(300):
        labels = torch.full((8,), -100 if (step, rank) == (3, 1) else 0)
        if (labels < 0).all():
            continue
        nn.functional.cross_entropy(model(torch.randn(8, 4)), labels).backward()
    distributed.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(work, (f"{folder}/store",), 2, start_method="fork")
