"""The program that a dying process starts from its signal's handler, and waits for."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

from torchblame._launch.deaths import has_crashed, most_telling
from torchblame._launch.elastic import leave_error_file
from torchblame._launch.failure import Failure
from torchblame._launch.hangs import deliver_hang, report_of_end
from torchblame._launch.overhearing import identity_of
from torchblame._launch.records import Record, records_of
from torchblame._launch.relatives import Relatives
from torchblame._launch.run_log import RunLog
from torchblame._launch.screen import Screen, say_in_one_line

_SECONDS_FOR_CHILDREN = 0.3


def _child_in_place_of(own: Record) -> Record | None:
    """A process that SIGTERM finds waiting may be waiting for a child, or only have started it."""
    if not own.has_trained and any(each.has_trained for each in records_of(own.about.run)):
        time.sleep(_SECONDS_FOR_CHILDREN)  # A scheduler signals them all at about the same time.
    children = [each for each in records_of(own.about.run) if each.path != own.path]
    crashed = [each for each in children if has_crashed(each) and each.ended_at >= own.active_at]
    ended = [each for each in children if each.signal == signal.SIGTERM and not own.has_trained]
    return most_telling([*crashed, *(each for each in ended if each.is_dead())])


def _is_failure(data: dict[str, Any]) -> bool:
    """SIGTERM is how healthy jobs are ended too."""
    death = data["evidence"]["death"]
    return bool(death["signal"] != "SIGTERM" or death["idle_seconds"])


def _tell(own: Record, report: str | None, scratch: str) -> None:
    child = _child_in_place_of(own) if own.signal == signal.SIGTERM else None
    data = report_of_end(child or own)
    if data["kind"] == "hang":
        deliver_hang(data, Screen(scratch), Failure(scratch, report), RunLog(report))
        return
    if not _is_failure(data):
        say_in_one_line(data["message"])
        return
    # A folder on a network may hang, and a pipe may be full, so neither waits for the other.
    printing = threading.Thread(target=Screen(scratch).show, args=(data, "torchblame: ", False))
    printing.start()
    RunLog(report).append("death", data)
    Failure(scratch, report).offer(data, is_final=own.signal != signal.SIGTERM)
    leave_error_file(data)
    printing.join()


def main() -> None:
    _, settings, path = sys.argv
    report, scratch, stderr = json.loads(settings)
    if (own := Record.read(Path(path))) is None:
        os._exit(1)
    _tell(own, report, scratch)
    # What went to a stderr that the program has redirected may never be read.
    if report or list(identity_of(sys.stderr) or ()) == stderr:
        if own.job:
            own.leave_to_peers()
        own.remove()
        Relatives(own.about.run).remove_dead()
    if not Relatives(own.about.run).has_living_rank():
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)
