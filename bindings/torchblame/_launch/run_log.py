"""The log beside ``--report``, which has one line of JSON for each report of any process."""

import collections
import datetime
import json
import os
from pathlib import Path
from typing import Any, Literal

from torchblame._launch.locks import locked
from torchblame._launch.report_file import MAX_BYTES, own_rank
from torchblame._launch.screen import say_in_one_line

Event = Literal["alarm", "warning", "forgiven", "finding", "exception", "death", "hang"]


def _rank_of(data: dict[str, Any]) -> int | None:
    rank = own_rank() if data["blame"]["rank"] is None else str(data["blame"]["rank"])
    return int(rank) if rank and rank.isdecimal() else None


def _is_foreign(path: Path) -> bool:
    """True for a file of JSON lines that are no reports, such as a data set."""
    try:
        with path.open("rb") as file:
            first = json.loads(file.readline(MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return False
    return not isinstance(first, dict) or not {"kind", "blame"} & first.keys()


class RunLog:
    def __init__(self, report: str | None) -> None:
        self.path = report and Path(report.removesuffix(".json") + ".jsonl")
        self.counts: collections.Counter[Event] = collections.Counter()

    def append(self, event: Event, data: dict[str, Any]) -> None:
        event = "finding" if data["kind"] == "finding" else event
        self.counts[event] += 1
        if not self.path:
            return
        if self.counts.total() == 1 and _is_foreign(self.path):
            taken, self.path = self.path, self.path.with_suffix(".torchblame.jsonl")
            say_in_one_line(f"{taken} is another program's file, so reports go to {self.path}")
        entry = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "host": os.uname().nodename,
            "rank": _rank_of(data),
            "process": os.getpid(),
            "event": event,
        }
        line = (json.dumps(entry | data) + "\n").encode("ascii")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with locked(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND) as file:
                size = os.fstat(file).st_size
                if size > 0 and os.pread(file, 1, size - 1) != b"\n":
                    line = b"\n" + line  # A writer has died in the middle of its line.
                while line:
                    line = line[os.write(file, line) :]
        except OSError as cause:
            say_in_one_line(f"cannot add a report to {self.path}: {cause.strerror}")
