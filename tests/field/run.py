"""Runs drivers of other people's libraries watched and unwatched, and fails if watching harms one.

In the table, each pair of figures is for `--scan every_op` and `--scan at_backward`. CPU time is
watched over unwatched, for the whole process and for the work after the imports.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from field.judging import Outcome, baseline_faults, harms
from field.measuring import kill_running, measure

DRIVERS = {path.stem: path for path in sorted(Path(__file__).resolve().parent.glob("drivers/*.py"))}
SCANS = ("every_op", "at_backward")
WATCHING = ("-m", "torchblame", "--report", "report.json", "--on-finding", "raise")
TIMEOUT_SECONDS = 600
STDERR_LINES_SHOWN = 25
HEADER = (
    f"Each pair of figures is for {' / '.join(SCANS)}.\n\n"
    "| Driver | Unwatched peak, MB | Added MB | CPU ratio | CPU ratio after imports | Result |\n"
    "|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class Trial:
    name: str
    unwatched: Outcome
    watched: dict[str, Outcome]  # The keys are ways of scanning.


def try_driver(name):
    script = DRIVERS[name]
    with tempfile.TemporaryDirectory(prefix="field-inductor-") as cache:

        def run_script(*launcher):
            return measure([*launcher, script], cache, TIMEOUT_SECONDS)

        if "torch.compile(" in script.read_text():
            # A discarded run fills Inductor's cache, so that the measured runs are alike.
            run_script()
        unwatched = run_script()
        scans = () if baseline_faults(unwatched) else SCANS
        return Trial(name, unwatched, {s: run_script(*WATCHING, "--scan", s) for s in scans})


def failures(trial):
    """The label, the outcome and the reasons of each run that failed."""
    judged = [("unwatched", trial.unwatched, baseline_faults(trial.unwatched))]
    judged += [(scan, run, harms(trial.unwatched, run)) for scan, run in trial.watched.items()]
    return [(label, outcome, reasons) for label, outcome, reasons in judged if reasons]


def ratio(watched_seconds, unwatched_seconds):
    if not (watched_seconds and unwatched_seconds):
        return "-"
    return f"{watched_seconds / unwatched_seconds:.2f}"


def row(trial):
    unwatched, watched = trial.unwatched, trial.watched.values()
    verdicts = [f"**{label}**: {', '.join(reasons)}" for label, _, reasons in failures(trial)]
    cells = [
        trial.name,
        f"{unwatched.peak_mb:.0f}",
        " / ".join(f"{round(run.peak_mb - unwatched.peak_mb):+}" for run in watched),
        " / ".join(ratio(run.cpu_seconds, unwatched.cpu_seconds) for run in watched),
        " / ".join(ratio(run.work_seconds, unwatched.work_seconds) for run in watched),
        "; ".join(verdicts).replace("|", r"\|") or "ok",
    ]
    return f"| {' | '.join(cells)} |"


def show_stderr_of_failures(trial):
    for label, outcome, _ in failures(trial):
        if lines := outcome.stderr.splitlines()[-STDERR_LINES_SHOWN:]:
            print(f"\n{trial.name}, {label}, end of stderr:", *lines, sep="\n    ", file=sys.stderr)


def parse(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="drivers to run; by default, all")
    parser.add_argument(
        "--jobs",
        type=int,
        default=len(os.sched_getaffinity(0)),
        metavar="N",
        help="how many drivers run at once; by default, one for each core",
    )
    options = parser.parse_intermixed_args(arguments)
    if unknown := [name for name in options.names if name not in DRIVERS]:
        parser.error(f"no driver is named {', '.join(unknown)}; choose from {', '.join(DRIVERS)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def main(arguments=None):
    options = parse(arguments)
    print(HEADER, flush=True)
    trials = []
    with ThreadPoolExecutor(options.jobs) as pool:
        pending = [pool.submit(try_driver, name) for name in options.names or DRIVERS]
        try:
            for finished in as_completed(pending):
                trials.append(finished.result())
                print(row(trials[-1]), flush=True)
        finally:
            # Ctrl-C does not reach the drivers, as each has a process group of its own.
            pool.shutdown(wait=False, cancel_futures=True)
            while any(future.running() for future in pending):
                kill_running()
                time.sleep(0.1)
    failed = [trial for trial in trials if failures(trial)]
    for trial in failed:
        show_stderr_of_failures(trial)
    print(f"\n{len(trials) - len(failed)} passed, {len(failed)} failed", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
