"""Instructions in a step over those in a process that has never watched, counted by callgrind."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from loads import LOADS, lstm_with_peer

# The first is the baseline. The last runs after every scope has closed.
_PHASES = {
    "never": "control",
    "step": "step",
    "replay": "replay",
    "traces": "traces",
    "no findings": "no-findings",
    "full": "full",
    "at_backward": "at_backward",
    "closed": "control",
}

# CI fails above these ratios for the LSTM load, which leave a little for the state of the heap.
_CEILINGS = {"full": 1.08, "at_backward": 1.137}
_CEILING_OF_RECORD = 0.005  # This is on top of `full`.
_CEILING_OF_RANK = 0.02  # This is on top of both, for the same load under DDP.
_WARM_UP_STEPS = 5  # The first survey for findings is over by then.


def _run_phases(name: str, phases: Sequence[str]) -> None:
    """Under callgrind: dumps the count of one warm step for each phase."""
    import gc

    import torch
    from modes import MODES, as_rank, with_record, without_findings

    torch.set_num_threads(1)
    torch.manual_seed(0)
    load = (
        lstm_with_peer((_WARM_UP_STEPS + 1) * len(phases) + 1) if name == "ddp" else LOADS[name]()
    )
    load.step()
    gc.disable()  # A collection would fall into one phase by chance.
    switch = subprocess.Popen(
        ["callgrind_control", "--instr=on", str(os.getpid())],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while switch.poll() is None:  # Valgrind answers only while the program runs.
        pass
    modes = {**MODES, "no-findings": without_findings, "recorded": with_record, "rank": as_rank}
    for phase in phases:
        with modes[_PHASES.get(phase, phase)](load) as step:
            for _ in range(_WARM_UP_STEPS):
                step()
            torch._C._valgrind_toggle()
            step()
            torch._C._valgrind_toggle_and_dump_stats()


def count(name: str, phases: Sequence[str], folder: Path) -> list[int]:
    options = [
        "--instr-atstart=no",
        "--collect-atstart=no",
        f"--callgrind-out-file={folder / name}",
    ]
    command = [sys.executable, __file__, "--inside", name, *phases]
    subprocess.run(
        ["valgrind", "--quiet", "--tool=callgrind", *options, *command],
        env={**os.environ, "PYTHONHASHSEED": "0"},
        check=True,
    )
    dumps = ((folder / f"{name}.{number + 1}").read_text() for number in range(len(phases)))
    return [int(re.findall(r"^totals: (\d+)", dump, re.MULTILINE)[0]) for dump in dumps]


def print_table(loads: Sequence[str], folder: Path) -> None:
    print("| load | million instructions |", " | ".join(list(_PHASES)[1:]), "|")
    print("|---" * (len(_PHASES) + 1) + "|")
    for name in loads:
        never, *others = count(name, list(_PHASES), folder)
        ratios = (f"{each / never:.3f}" for each in others)
        print(f"| {name} | {never / 1e6:.1f} |", " | ".join(ratios), "|", flush=True)


def check_ceilings(folder: Path) -> None:
    never, *others = count("lstm", ["never", *_CEILINGS], folder)
    ratios = {phase: each / never for phase, each in zip(_CEILINGS, others, strict=True)}
    for phase, ratio in ratios.items():
        print(f"lstm, {phase}: {ratio:.4f} times the instructions, of {_CEILINGS[phase]} allowed")
    # Two processes differ by more than the record costs, so both sides are counted in one.
    never, full, recorded = count("lstm", ["never", "full", "recorded"], folder)
    added = (recorded - full) / never
    print(f"lstm, the record for deaths: {added:.4f} more, of {_CEILING_OF_RECORD} allowed")
    of_ddp, alone, of_rank = count("ddp", ["never", "recorded", "rank"], folder)
    for_hangs = (of_rank - alone) / of_ddp
    print(
        f"lstm under DDP, the record for hangs: {for_hangs:.4f} more, of {_CEILING_OF_RANK} allowed"
    )
    over = [phase for phase, ratio in ratios.items() if ratio > _CEILINGS[phase]]
    over += ["recorded"] * (added > _CEILING_OF_RECORD) + ["rank"] * (for_hangs > _CEILING_OF_RANK)
    if over:
        sys.exit(f"over the ceiling: {', '.join(over)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=["lstm", "gpt2-64"])
    parser.add_argument("--ceilings", action="store_true", help="fail if watching costs too much")
    parser.add_argument("--keep", type=Path, help="a folder for callgrind's profiles")
    parser.add_argument("--inside", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        _run_phases(options.inside[0], options.inside[1:])
        return
    with tempfile.TemporaryDirectory() as scratch:
        if options.ceilings:
            check_ceilings(options.keep or Path(scratch))
        else:
            print_table(options.loads, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
