"""Whether time and memory stay flat in long runs, large graphs and deep stacks."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from measure import median_ratio, seconds
from torch import Tensor

import torchblame

weight = torch.ones(4, requires_grad=True)


class _Mallinfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Mallinfo
    return int(mallinfo2().in_use)


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6


def growth(steps: int) -> float:
    """Each step's code is generated anew, and makes a mask, an in-place write and a graph."""
    with torchblame.detect_anomaly():
        for step in range(steps + 1000):
            if step == 1000:
                start = resident_megabytes()
            source = f"(w * {step % 7}).add_(m.log()).softmax(0)[0].backward()  # {step}"
            exec(source, {"w": weight, "m": torch.tensor([1.0, 0, 1, 1])})
        return resident_megabytes() - start


def chain(nodes: int, depth: int) -> Tensor:
    if depth > 0:
        return chain(nodes, depth - 1)
    x = weight + 0
    for _ in range(nodes):
        x = x.tanh()
    return x.sum()


def time_ratio(build: Callable[[], Tensor]) -> float:
    def unwatched() -> float:
        return seconds(lambda: build().backward(), 2)

    return median_ratio(torchblame.detect_anomaly()(unwatched), unwatched, 3)


def added_bytes(build: Callable[[], Tensor]) -> int:
    def held() -> int:
        graphs = [chain(10_000, 0)]  # Takes up the spare records, which would hide the cost.
        before = heap_bytes()
        graphs.append(build())
        return heap_bytes() - before

    with torchblame.detect_anomaly():
        watched = [held() for _ in range(2)][-1]
    return watched - held()


def print_row(nodes: int, depth: int, nans: int) -> None:
    with torchblame.detect_anomaly():
        living = [torch.zeros(2) / 0 for _ in range(nans)]
    build = functools.partial(chain, nodes, depth)
    cost = f"{time_ratio(build):.2f} | {added_bytes(build) / nodes:.0f}"
    print(f"| {nodes} | {depth} | {len(living)} | {cost} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(
        "| nodes | stack depth | living NaN tensors | time | added bytes a node |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for row in (
        (1000, 20, 100),
        (10_000, 20, 100),
        (1000, 200, 100),
        (1000, 20, 1000),
        (1000, 20, 10_000),
    ):
        print_row(*row)
    print(f"growth over 100,000 steps of generated code: {growth(100_000):.1f} MB")
