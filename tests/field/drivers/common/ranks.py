"""Runs a driver's work on several ranks of one machine."""

from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing

from common import run


def run_on_ranks(work, count):
    torch.multiprocessing.spawn(_join_and_run, args=(work, count), nprocs=count)


def _join_and_run(rank, work, count):
    meeting_place = Path("rendezvous").resolve().as_uri()
    dist.init_process_group("gloo", init_method=meeting_place, rank=rank, world_size=count)
    run(work)
    dist.barrier()
    dist.destroy_process_group()


def show_each_rank(*results):
    """Prints the results of all ranks from rank 0, so that their order is fixed."""
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, results)
    if dist.get_rank() == 0:
        for rank, results_of_rank in enumerate(gathered):
            print("rank", rank, *results_of_rank)
