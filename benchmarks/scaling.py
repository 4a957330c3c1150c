"""Whether time and memory stay flat in long runs, large graphs and deep stacks."""

import contextlib
import functools
import multiprocessing
from collections.abc import Callable
from pathlib import Path

import torch
from measure import median_ratio, seconds
from torch import Tensor

import torchblame

weight = torch.ones(4, requires_grad=True)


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


def bytes_of_a_node(is_watched: bool, nodes: int = 200_000) -> float:
    with torchblame.detect_anomaly() if is_watched else contextlib.nullcontext():
        # The first graph fills the log and the archive, whose sizes are bounded.
        graphs = [chain(nodes, 0)]
        before = resident_megabytes()
        graphs.append(chain(nodes, 0))
        return (resident_megabytes() - before) * 1e6 / nodes


def added_bytes_of_a_node() -> float:
    """Each side gets a new process, as memory that was freed earlier would hide the cost."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        watched, unwatched = processes.map(bytes_of_a_node, (True, False), chunksize=1)
    return watched - unwatched


def print_row(nodes: int, depth: int, nans: int) -> None:
    with torchblame.detect_anomaly():
        living = [torch.zeros(2) / 0 for _ in range(nans)]
    build = functools.partial(chain, nodes, depth)
    print(f"| {nodes} | {depth} | {len(living)} | {time_ratio(build):.2f} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| nodes | stack depth | living NaN tensors | time |", "|---" * 4 + "|", sep="\n")
    for row in (
        (1000, 20, 100),
        (10_000, 20, 100),
        (1000, 200, 100),
        (1000, 20, 1000),
        (1000, 20, 10_000),
    ):
        print_row(*row)
    print(f"added for each node: {added_bytes_of_a_node():.0f} bytes")
    print(f"growth over 100,000 steps of generated code: {growth(100_000):.1f} MB")
