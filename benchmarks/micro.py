"""The scan beside memcpy and isfinite, and a passing check beside an assert."""

import ctypes
import functools
from collections.abc import Callable

import torch
from measure import median_ratio, seconds
from torch import Tensor

import torchblame
from torchblame._extension import C


def best(work: Callable[[], object], repeats: int) -> float:
    return min(seconds(work, repeats) for _ in range(7))


def print_scan_speeds(x: Tensor) -> None:
    target, size = torch.ones_like(x), x.numel() * x.element_size()
    works: list[Callable[[], object]] = [
        lambda: C.non_finite_kinds(x),
        lambda: ctypes.memmove(target.data_ptr(), x.data_ptr(), size),
        lambda: torch.isfinite(x).all(),
    ]
    speeds = (f"{size / best(work, max(1, 2**23 // size)) / 1e9:.1f}" for work in works)
    print(f"| {size >> 10} KiB |", " | ".join(speeds), "|")


def print_check_cost(condition: Tensor) -> None:
    ours = functools.partial(seconds, lambda: torchblame.check(condition), 200)
    theirs = functools.partial(seconds, lambda: bool(condition.all()), 200)
    ratio = median_ratio(ours, theirs, 0.5)
    print(f"check over assert cond.all(), {condition.numel()} elements: {ratio:.2f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| float32, GB/s | scan | memcpy | isfinite(x).all() |\n|---|---|---|---|")
    for count in (2**16, 2**20, 2**25):
        print_scan_speeds(torch.ones(count))
    for count in (1, 4096, 2**18):
        print_check_cost(torch.ones(count, dtype=torch.bool))
