"""Prints the launches, the bytes read and the waits of one step, as the table for docs/gpu.md."""

import contextlib
import json
import sys

import torch
from gpu_loads import LOADS, gpt2_small

import cuda_stub
import torchblame


def count_step(step, scope):
    with scope:
        step(), step(), step()
        torch.cuda.reset_peak_memory_stats()
        return cuda_stub.counts_of(step) | {"peak_bytes": torch.cuda.max_memory_allocated()}


def count_load(step):
    scans = ("at_backward", "every_op")
    return {"unwatched": count_step(step, contextlib.nullcontext())} | {
        scan: count_step(step, torchblame.detect_anomaly(scan=scan)) for scan in scans
    }


def print_table(counts):
    print("| load | scan | torch's launches | ours | MB read | waits | added peak bytes |")
    print("|---" * 7 + "|")
    for name, load in counts.items():
        unwatched = load.pop("unwatched")
        for scan, own in load.items():
            added = own["peak_bytes"] - unwatched["peak_bytes"]
            cells = (own["torch_launches"], own["our_launches"], f"{own['bytes_read'] / 1e6:,.0f}")
            print(
                "|", " | ".join(map(str, (name, f"`{scan}`", *cells, own["our_waits"], added))), "|"
            )


if __name__ == "__main__":
    cuda_stub.configure("only_counts")
    # A process that has had peers scans more, so this load comes last.
    loads = LOADS | {"GPT-2 small, FSDP2": lambda: gpt2_small(fused=False, is_sharded=True)}
    counts = {name: count_load(make_step()) for name, make_step in loads.items()}
    print(json.dumps(counts)) if "--json" in sys.argv else print_table(counts)
