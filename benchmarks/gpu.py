"""Costs on a CUDA card, as the table for docs/gpu.md."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gpu_loads import LOADS, Step
from measure import Timer, median_ratio, seconds
from torch.optim.optimizer import register_optimizer_step_pre_hook

import torchblame

Scope = Callable[[], Any]


@contextlib.contextmanager
def _waiting_in_each_step() -> Iterator[None]:
    """This is the share of our cost that comes from keeping the host from running ahead."""
    with register_optimizer_step_pre_hook(lambda *_: torch.cuda.synchronize()):
        yield


SCOPES: dict[str, Scope] = {
    "control": contextlib.nullcontext,
    "a wait alone": _waiting_in_each_step,
    "at_backward": torchblame.detect_anomaly,
    "every_op": lambda: torchblame.detect_anomaly(scan="every_op"),
    "stock": torch.autograd.detect_anomaly,
}
STEPS = 8


def _time_steps(step: Step, scope: Scope) -> float:
    """Only the ends wait, so an unwatched host runs ahead as it does in training."""
    with scope():
        step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        seconds(step, STEPS)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / STEPS


def _host_time(work: Callable[[], object]) -> Timer:
    def timer() -> float:
        torch.cuda.synchronize()
        return seconds(work, 200)

    return timer


def _waiting_at_its_end(step: Step) -> Step:
    """A job that reads its loss in each step does so."""

    def waiting() -> None:
        step()
        torch.cuda.synchronize()

    return waiting


def print_steps() -> None:
    waiting = "GPT-2 small, fused AdamW"
    loads = LOADS | {
        f"{waiting}, with a wait of its own": lambda: _waiting_at_its_end(LOADS[waiting]())
    }
    print("| load | ms |", " | ".join(SCOPES), "|")
    print("|---" * (len(SCOPES) + 2) + "|")
    for name, make_step in loads.items():
        timer = functools.partial(_time_steps, make_step())
        timer(torchblame.detect_anomaly)  # The first steps scan every op.
        plain = functools.partial(timer, contextlib.nullcontext)
        ratios = (
            median_ratio(functools.partial(timer, scope), plain, 1, 2 if mode == "stock" else 6)
            for mode, scope in SCOPES.items()
        )
        print(
            f"| {name} | {1000 * plain():.2f} |",
            " | ".join(f"{each:.3f}" for each in ratios),
            "|",
            flush=True,
        )


def print_checks() -> None:
    condition = torch.ones(1, dtype=torch.bool, device="cuda")
    asynchronous = _host_time(lambda: torch._assert_async(condition))
    for name, work in {
        "check": lambda: torchblame.check(condition),
        "assert cond.all()": lambda: bool(condition.all()),
    }.items():
        ratio = median_ratio(_host_time(work), asynchronous, 1)
        print(f"`{name}` takes {ratio:.2f} times the host time of `torch._assert_async`.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, end="\n\n")
    print_checks()
    print()
    print_steps()
