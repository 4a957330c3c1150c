"""Work that could cost far more than an ordinary step, at a usual size and at ten times that."""

import ctypes
import threading
from collections.abc import Callable

import torch
from measure import median_ratio, seconds
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchblame

Work = Callable[[], object]


def rows_by_index(times: int) -> Work:
    table, rows = torch.zeros(100_000 * times, 128), torch.randn(64, 128)
    ids = torch.randint(len(table), (64,))
    return lambda: table.__setitem__(ids, rows)


def histogram(times: int) -> Work:
    counts, ones = torch.zeros(100_000 * times), torch.ones(1000)
    ids = torch.randint(len(counts), (1000,))
    return lambda: counts.scatter_add_(0, ids, ones)


def strided_write(times: int) -> Work:
    table, column = torch.zeros(10_000 * times, 32), torch.randn(10_000 * times)
    return lambda: table[:, 3].copy_(column)


def attention_with_inf(times: int) -> Work:
    query = torch.randn(4 * times, 128, 32, requires_grad=True)
    hidden = torch.ones(128, 128, dtype=torch.bool).triu(1)

    def step() -> None:
        scores = (query @ query.mT).masked_fill(hidden, -torch.inf)
        (scores.softmax(-1) @ query).sum().backward()

    return step


def stack_of_rows_with_nan(times: int) -> Work:
    table = torch.randn(64 * times, 100)
    table[:, 7] = torch.nan
    return lambda: torch.stack([table[row] for row in range(len(table))])


def modules_made_on_the_spot(times: int) -> Work:
    inputs = torch.randn(8, 32, requires_grad=True)
    return lambda: [nn.ReLU()(inputs) for _ in range(20 * times)]


def loader_of_tensors(times: int) -> Work:
    loader = DataLoader(TensorDataset(torch.randn(400, 16), torch.randn(400)), 4 * times)
    return lambda: list(loader)


def loader_of_records(times: int) -> Work:
    records = [{"ids": list(range(512)), "text": "a"} for _ in range(640)]
    loader: DataLoader[object] = DataLoader(records, 32 * times, collate_fn=list)  # type: ignore[arg-type]
    return lambda: list(loader)


CLIFFS = (
    rows_by_index,
    histogram,
    strided_write,
    attention_with_inf,
    stack_of_rows_with_nan,
    modules_made_on_the_spot,
    loader_of_tensors,
    loader_of_records,
)


def time_ratio(work: Work) -> float:
    def unwatched() -> float:
        work()
        return seconds(work, 5)

    return median_ratio(torchblame.detect_anomaly()(unwatched), unwatched, 1)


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


def bytes_for_a_thread(count: int = 50) -> float:
    weight, together = torch.ones(4, requires_grad=True), threading.Barrier(count + 1)

    def train() -> None:
        weight.tanh().detach()
        together.wait()
        together.wait()

    before = heap_bytes()
    for _ in range(count):
        threading.Thread(target=train).start()
    together.wait()
    held = heap_bytes() - before
    together.wait()
    return held / count


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| work | usual size | ten times that |\n|---|---|---|")
    for make in CLIFFS:
        cells = (f"{time_ratio(make(times)):.2f}" for times in (1, 10))
        print(f"| `{make.__name__}` |", " | ".join(cells), "|", flush=True)
    added = torchblame.detect_anomaly()(bytes_for_a_thread)() - bytes_for_a_thread()
    print(f"added for each thread: {added / 1000:.0f} kB")
