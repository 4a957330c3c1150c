"""The cost of watching a compiled GPT-2: in a step, in compiling, and in peak memory."""

import argparse
import contextlib
import functools
import multiprocessing
import os
import resource
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from loads import Load, gpt2
from measure import STEADY_HEAP, in_new_process, median_ratio
from modes import MODES, Step, unwatched

# Each has its width, its batch, its tokens and its vocabulary.
SIZES = {"64": (64, 4, 64, 1000), "256": (256, 4, 64, 1000), "256-50000": (256, 4, 64, 50_000)}
WAYS = ("whole", "blocks")


def _compiled(size: str, way: str) -> Load:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    load = gpt2(*SIZES[size])
    load.model.config.use_cache = False  # type: ignore[union-attr]
    blocks = load.model.get_submodule("transformer.h").children()
    for part in [load.model] if way == "whole" else blocks:
        part.compile()
    return load


@contextlib.contextmanager
def _step_in(size: str, way: str, mode: str) -> Iterator[Step]:
    with MODES.get(mode, unwatched)(_compiled(size, way)) as step:
        for _ in range(6):  # The first survey for findings is over by then.
            step()
        yield step


def _first_steps(size: str, way: str, mode: str, cache: str | None) -> tuple[float, float]:
    """The CPU seconds of the first step, with those of the C++ compiler, and the peak in MB."""
    os.environ.update(
        {"TORCHINDUCTOR_CACHE_DIR": cache} if cache else {}, TORCHINDUCTOR_COMPILE_THREADS="1"
    )
    with MODES.get(mode, unwatched)(_compiled(size, way)) as step:
        began = sum(os.times()[:4])
        step()
        taken = sum(os.times()[:4]) - began
        for _ in range(5):
            step()
    return taken, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _side_by_side(size: str, way: str, is_cold: bool) -> list[tuple[float, float]]:
    """Both run at the same time, so that the machine's drift is the same for both."""
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pool = stack.enter_context(ProcessPoolExecutor(2, spawn, max_tasks_per_child=1))
        caches = [
            stack.enter_context(tempfile.TemporaryDirectory()) if is_cold else None
            for _ in range(2)
        ]
        return list(pool.map(functools.partial(_first_steps, size, way), ("never", "full"), caches))


def _row(size: str, way: str, budget: float, is_cold: bool) -> str:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, STEADY_HEAP))
        never, *watched = (
            stack.enter_context(in_new_process(functools.partial(_step_in, size, way, mode), 1))
            for mode in ("never", "full", "at_backward")
        )
        milliseconds = 1000 * min(never() for _ in range(3))
        ratios = [median_ratio(timer, never, budget, 20) for timer in watched]
    (plain_time, plain_peak), (time_taken, peak) = _side_by_side(size, way, is_cold)
    cells = [
        size,
        way,
        f"{milliseconds:.0f}",
        *(f"{each:.3f}" for each in (*ratios, time_taken / plain_time)),
    ]
    return f"| {' | '.join(cells)} | {plain_peak:.0f} | {peak - plain_peak:+.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--seconds", type=float, default=4, help="for each ratio")
    parser.add_argument("--cold", action="store_true", help="time compiling with empty caches")
    options = parser.parse_args()
    print("| width | compiled | ms | full | at_backward | first step | peak, MB | added |")
    print("|---" * 8 + "|")
    for size in options.sizes:
        for way in options.ways:
            print(_row(size, way, options.seconds, options.cold), flush=True)


if __name__ == "__main__":
    main()
