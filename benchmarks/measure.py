"""Ratios of two timings, taken in turns so that drift cancels."""

import contextlib
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator

Timer = Callable[[], float]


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


@contextlib.contextmanager
def forked(work: Callable[[], object], prepare: Callable[[], None]) -> Iterator[Timer]:
    """Times ``work`` in a child process, on demand."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def serve() -> None:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        prepare()
        while theirs.recv():
            work()
            theirs.send(seconds(work))

    def ask() -> float:
        ours.send(True)
        return float(ours.recv())

    child = context.Process(target=serve)
    child.start()
    yield ask
    ours.send(False)
    child.join()
