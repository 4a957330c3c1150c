"""Runs the GPU suite on all cores, stops at a deadline, and says what is left to run.

A machine with a card may have no network, and so no plugin for parallel tests.
"""

import argparse
import collections
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

_MAX_JOBS = 12  # Each process has a CUDA context, and some compile.
_PYTEST = [sys.executable, "-u", "-m", "pytest", "-p", "no:cacheprovider"]


def _collect(arguments: Sequence[str]) -> list[str]:
    command = [*_PYTEST, "--collect-only", "--verbosity=-1", *arguments]
    listed = subprocess.run(command, capture_output=True, text=True, check=False)
    if listed.returncode != 0:
        sys.exit(listed.stdout + listed.stderr)
    return [line for line in listed.stdout.splitlines() if "::" in line]


def _run_shares(arguments: Sequence[str], jobs: int, deadline: float) -> dict[str, str]:
    """Prints the failures, and returns the outcome of each test that has ended."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Path(folder, "outcomes")
        outcomes.touch()
        environment = {**os.environ, "TORCHBLAME_TEST_OUTCOMES": str(outcomes)}
        logs = [Path(folder, f"{job}.log") for job in range(jobs)]
        processes = []
        for job, log in enumerate(logs):
            options = ["--tb=short", f"--basetemp={folder}/{job}"]
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(
                        [*_PYTEST, *options, *arguments],
                        env={**environment, "TORCHBLAME_TEST_SHARE": f"{job}/{jobs}"},
                        stdout=output,
                        stderr=subprocess.STDOUT,
                        start_new_session=True,
                    )
                )
        # After an interrupt, pytest still prints the failures that it has had.
        for stop, grace in ((signal.SIGINT, 0), (signal.SIGKILL, 5)):
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline + grace - time.monotonic(), 0))
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, stop)
        printed = "\n".join(log.read_text(errors="replace") for log in logs)
        print(*re.findall(r"^=+ (?:FAILURES|ERRORS) =+$.*?(?=^=)", printed, re.M | re.S), sep="\n")
        rows = (line.partition(" ") for line in outcomes.read_text().splitlines())
        return {test: outcome for outcome, _, test in rows}


def _arguments_for(left: Sequence[str]) -> str:
    """A file stands for its tests once there are many."""
    functions = list(dict.fromkeys(each.partition("[")[0] for each in left))
    files = list(dict.fromkeys(each.partition("::")[0] for each in left))
    return " ".join(functions if len(functions) <= 8 else files)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600, help="stop after this time")
    options, arguments = parser.parse_known_args()
    deadline = time.monotonic() + options.seconds
    if not any(each.startswith("tests/") for each in arguments):
        arguments.append("tests/gpu")
    tests = _collect(arguments)
    jobs = min(len(os.sched_getaffinity(0)), _MAX_JOBS, len(tests))
    outcomes = _run_shares(arguments, jobs, deadline)
    counts = collections.Counter(outcomes.get(each, "not run") for each in tests)
    print(*(f"failed: {test}" for test in tests if outcomes.get(test) == "failed"), sep="\n")
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    if left := [each for each in tests if each not in outcomes]:
        print(f"Time has run out. Run the rest with: ./run gpu {_arguments_for(left)}")
    return 0 if set(counts) <= {"passed", "skipped"} else 1


if __name__ == "__main__":
    sys.exit(main())
