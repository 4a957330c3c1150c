import os
import tempfile

import torch
from torch import distributed, nn
from torch.multiprocessing.spawn import start_processes


def work(rank: int, store: str) -> None:
    distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(40):
        loss = model(torch.randn(8, 4)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if rank == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    distributed.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        start_processes(work, (f"{folder}/store",), 2, start_method="fork")
