"""Ratios of two timings, taken in turns so that drift cancels."""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection

Timer = Callable[[], float]
# Otherwise glibc returns and refetches large blocks by chance, which moves a step by 20%.
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def median_ratio(measured: Timer, baseline: Timer, budget: float, pairs: int = 8) -> float:
    """The median over as many pairs as fit in ``budget`` seconds, and at least ``pairs``."""
    measured(), baseline()
    ratios: list[float] = []
    deadline = time.perf_counter() + budget
    while len(ratios) < pairs or time.perf_counter() < deadline:
        ratios.append(measured() / baseline())
        ratios.append(1 / (baseline() / measured()))
    return statistics.median(ratios)


Setting = Callable[[], contextlib.AbstractContextManager[Callable[[], object]]]


def _serve(setting: Setting, cores: int, pipe: Connection) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    with setting() as work:
        while pipe.recv():
            work()  # The other process has had the caches meanwhile.
            pipe.send(seconds(work))


@contextlib.contextmanager
def in_new_process(setting: Setting, cores: int) -> Iterator[Timer]:
    """Times the work that ``setting`` gives in a process of its own, on demand."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()

    def ask() -> float:
        ours.send(True)
        return float(ours.recv())

    child = context.Process(target=_serve, args=(setting, cores, theirs))
    child.start()
    theirs.close()
    yield ask
    ours.send(False)
    child.join()
