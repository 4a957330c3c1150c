"""Whether time and memory stay flat in long runs, large graphs and deep stacks."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from measure import median_ratio, seconds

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


def chain(nodes: int, depth: int) -> None:
    if depth > 0:
        return chain(nodes, depth - 1)
    x = weight + 0
    for _ in range(nodes):
        x = x.tanh()
    x.sum().backward()
    return None


def cost(work: Callable[[], None]) -> float:
    def watched() -> float:
        with torchblame.detect_anomaly():
            return seconds(work, 2)

    return median_ratio(watched, functools.partial(seconds, work, 2), 1.5)


def with_living_nans(count: int) -> float:
    with torchblame.detect_anomaly():
        living = [torch.zeros(2) / 0 for _ in range(count)]
    ratio = cost(lambda: chain(1000, 20))
    living.clear()
    return ratio


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"growth over 100,000 steps of generated code: {growth(100_000):.1f} MB")
    for nodes, depth in ((1000, 20), (10_000, 20), (1000, 200)):
        print(f"{nodes} nodes at depth {depth}: {cost(functools.partial(chain, nodes, depth)):.2f}")
    for count in (1000, 10_000):
        print(f"1000 nodes beside {count} living NaN tensors: {with_living_nans(count):.2f}")
