"""Step time over that of an unwatched step, for torchblame and its peers in one run."""

import argparse
import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from loads import LOADS, Load, gpt2
from measure import STEADY_HEAP, in_new_process, median_ratio, seconds
from modes import MODES, PEERS, Mode, Step, unwatched

_PLOTTED = {
    "stock": "torch.autograd.detect_anomaly",
    "dispatch": "Python dispatch mode",
    "hf": "DebugUnderflowOverflow",
    "full": "torchblame",
}


_APART = ("control", "full", "at_backward", "closed")


def _time_step(load: Load, mode: Mode) -> float:
    with mode(load) as step:
        # As in a long run, a step from the same line warms the caches. A long one needs none.
        for _ in range(2):
            if (taken := seconds(step)) > 0.2:
                break
        return taken


def ratio(load: Load, name: str, budget: float) -> float:
    timer = functools.partial(_time_step, load)
    share = 0.25 if name in PEERS else 5 if name == "full" else 1  # By how fine a measure it needs.
    return median_ratio(
        lambda: timer(MODES[name]), lambda: timer(unwatched), budget * share, int(10 * share)
    )


@contextlib.contextmanager
def _step_in(name: str, mode: str, threads: int) -> Iterator[Step]:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    load = LOADS[name]()
    if mode == "closed":
        with MODES["full"](load):
            pass
    with MODES.get(mode, unwatched)(load) as step:
        for _ in range(5):  # The first survey for findings is over by then.
            step()
        yield step


def ratios_over_never(name: str, modes: Sequence[str], budget: float) -> dict[str, float]:
    """Our kernels stay once a scope has been open, so each side has a process of its own."""
    threads = torch.get_num_threads()
    cores = threads if name != "threads" else len(os.sched_getaffinity(0))
    with contextlib.ExitStack() as stack:
        never, *others = (
            stack.enter_context(
                in_new_process(functools.partial(_step_in, name, mode, threads), cores)
            )
            for mode in ("never", *modes)
        )
        pairs = zip(modes, others, strict=True)
        return {mode: median_ratio(timer, never, budget, 50) for mode, timer in pairs}


def print_table(loads: list[str], modes: list[str], budget: float) -> None:
    print("| load | ms |", " | ".join(modes), "|")
    print("|---" * (len(modes) + 2) + "|")
    for name in loads:
        apart = ratios_over_never(name, [each for each in modes if each in _APART], budget)
        torch.manual_seed(0)
        load = LOADS[name]()
        milliseconds = 1000 * min(seconds(load.step) for _ in range(4))
        cells = (f"{apart.get(mode) or ratio(load, mode, budget):.3f}" for mode in modes)
        print(f"| {name} | {milliseconds:.1f} |", " | ".join(cells), "|", flush=True)


def draw_plot(path: Path, budget: float) -> None:
    from matplotlib.figure import Figure

    loads = [gpt2(width, 2, 64) for width in (32, 64, 128, 256, 384)]
    sizes = [sum(each.numel() for each in load.model.parameters()) for load in loads]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label in _PLOTTED.items():
        ratios = [ratio(load, name, budget) for load in loads]
        axes.plot(sizes, ratios, marker="o", label=label)
    for size, value in zip(sizes, ratios, strict=True):  # Ours lie too close to 1 to read off.
        axes.annotate(
            f"{value:.2f}", (size, value), (0, -14), textcoords="offset points", ha="center"
        )
    axes.set(xscale="log", ylim=(0.5, None), ylabel="step time over an unwatched step")
    axes.set_xlabel("parameters (GPT-2, 4 layers, 2 x 64 tokens, CPU)")
    axes.axhline(1, color="grey", linewidth=0.5)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument(
        "--modes", nargs="+", choices=[*MODES, "closed"], default=[*MODES, "closed"]
    )
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=4, help="for most ratios")
    parser.add_argument("--plot", type=Path, help="draw cost against model size instead")
    options = parser.parse_args()
    if not STEADY_HEAP.keys() <= os.environ.keys():
        os.environ.update(STEADY_HEAP)
        os.execv(sys.executable, sys.orig_argv)
    torch.set_num_threads(options.threads)
    if options.plot:
        draw_plot(options.plot, options.seconds)
    else:
        print_table(options.loads, options.modes, options.seconds)


if __name__ == "__main__":
    main()
