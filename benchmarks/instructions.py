"""Instructions in a step over those in a process that has never watched, counted by callgrind."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from loads import LOADS

# The first is the baseline. The last runs after every scope has closed.
_PHASES = {
    "never": "control",
    "step": "step",
    "replay": "replay",
    "traces": "traces",
    "no findings": "no-findings",
    "full": "full",
    "closed": "control",
}


def _run_phases(name: str) -> None:
    """Under callgrind: dumps the count of one warm step for each phase."""
    import gc

    import torch
    from modes import MODES, without_findings

    torch.set_num_threads(1)
    torch.manual_seed(0)
    load = LOADS[name]()
    load.step()
    gc.disable()  # A collection would fall into one phase by chance.
    switch = subprocess.Popen(
        ["callgrind_control", "--instr=on", str(os.getpid())],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while switch.poll() is None:  # Valgrind answers only while the program runs.
        pass
    for mode in _PHASES.values():
        with {**MODES, "no-findings": without_findings}[mode](load) as step:
            for _ in range(5):  # The first survey for findings is over by then.
                step()
            torch._C._valgrind_toggle()
            step()
            torch._C._valgrind_toggle_and_dump_stats()


def count(name: str, folder: Path) -> list[int]:
    options = [
        "--instr-atstart=no",
        "--collect-atstart=no",
        f"--callgrind-out-file={folder / name}",
    ]
    command = [sys.executable, __file__, "--inside", name]
    subprocess.run(
        ["valgrind", "--quiet", "--tool=callgrind", *options, *command],
        env={**os.environ, "PYTHONHASHSEED": "0"},
        check=True,
    )
    dumps = ((folder / f"{name}.{number + 1}").read_text() for number in range(len(_PHASES)))
    return [int(re.findall(r"^totals: (\d+)", dump, re.MULTILINE)[0]) for dump in dumps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=["lstm", "gpt2-64"])
    parser.add_argument("--keep", type=Path, help="a folder for callgrind's profiles")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        _run_phases(options.inside)
        return
    print("| load | million instructions |", " | ".join(list(_PHASES)[1:]), "|")
    print("|---" * (len(_PHASES) + 1) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.loads:
            never, *others = count(name, options.keep or Path(scratch))
            ratios = (f"{each / never:.3f}" for each in others)
            print(f"| {name} | {never / 1e6:.1f} |", " | ".join(ratios), "|", flush=True)


if __name__ == "__main__":
    main()
