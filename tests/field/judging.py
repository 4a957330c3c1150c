"""Decides whether watching harmed a run, from what it and its unwatched twin left behind."""

import re
import signal
from dataclasses import dataclass
from itertools import zip_longest

MEMORY_FACTOR = 1.05
MEMORY_SLACK_MB = 30
# Our messages start so, perhaps after a logger's prefix. A path through our package does not match.
OUR_MESSAGE = re.compile(r"torchblame(:|\.\w+(:| *\]))|\[torchblame\b")


@dataclass(frozen=True)
class Outcome:
    status: int  # A negative status is the signal that ended the process.
    timed_out: bool
    stdout: str
    stderr: str
    reports: tuple[str, ...]
    own_errors: tuple[str, ...]
    peak_mb: float
    cpu_seconds: float
    work_seconds: float | None  # This leaves out the imports, and only a finished run has it.


def ending(outcome):
    if outcome.timed_out:
        return "timed out"
    if outcome.status < 0:
        return f"died of signal {-outcome.status} ({signal.strsignal(-outcome.status)})"
    return f"exited with {outcome.status}"


def baseline_faults(unwatched):
    """Why a watched run cannot be compared with this one."""
    if unwatched.timed_out or unwatched.status != 0:
        return [ending(unwatched)]
    return [] if unwatched.stdout.strip() else ["printed nothing"]


def changed_status(unwatched, watched):
    return [ending(watched)] if ending(watched) != ending(unwatched) else []


def changed_output(unwatched, watched):
    lines = zip_longest(unwatched.stdout.splitlines(True), watched.stdout.splitlines(True))
    for number, (expected, actual) in enumerate(lines, start=1):
        if expected != actual:
            return [f"stdout differs at line {number}"]
    return []


def written_reports(watched):
    return [f"wrote {name}" for name in watched.reports]


def our_messages(watched):
    ours = [line.strip() for line in watched.stderr.splitlines() if OUR_MESSAGE.search(line)]
    return [f"said: {line}" for line in dict.fromkeys(ours)]


def swallowed_errors(watched):
    return [f"swallowed: {line}" for line in dict.fromkeys(watched.own_errors)]


def excess_memory(unwatched, watched):
    bound = MEMORY_FACTOR * unwatched.peak_mb + MEMORY_SLACK_MB
    if watched.peak_mb <= bound:
        return []
    return [f"peak of {watched.peak_mb:.0f} MB is over {bound:.0f} MB"]


def harms(unwatched, watched):
    """Every reason to fail the watched run. A healthy one has none."""
    return [
        *changed_status(unwatched, watched),
        *changed_output(unwatched, watched),
        *written_reports(watched),
        *our_messages(watched),
        *swallowed_errors(watched),
        *excess_memory(unwatched, watched),
    ]
