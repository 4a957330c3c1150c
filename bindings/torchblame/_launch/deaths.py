"""Makes the report of a dead process from its record."""

import json
import linecache
import os
import signal
import time
from collections.abc import Iterable
from typing import Any

from torchblame._launch.records import Record
from torchblame._util.headroom import kills_in

_MAX_SOURCE = 20_000


def _add_source(place: dict[str, Any], record: Record) -> bool:
    """The result is false if the file has been written since the process began."""
    if not place["file"] or place["file"].startswith("<"):
        return True
    file = place["file"] = os.path.normpath(os.path.join(record.about.started_in, place["file"]))
    if place.get("source", "") is not None or not place["line"] or not os.path.isfile(file):
        return True
    if os.stat(file).st_ctime > record.about.started:
        return False
    linecache.checkcache(file)
    place["source"] = linecache.getline(file, place["line"]).rstrip()[:_MAX_SOURCE] or None
    return True


def report_of_death(record: Record, seen_signal: int = 0) -> dict[str, Any]:
    from torchblame import _deaths

    kills = kills_in(record.about.counter_of_kills) if record.about.is_of_this_boot else None
    aftermath = {
        "signal": record.signal_of_zombie() or seen_signal,
        "kills_for_memory": max((kills or 0) - record.kills_for_memory, 0),
        "seconds_since": time.time() - record.wall_time,
        "search": json.loads(record.search) if record.search else None,
    }
    diagnosis = _deaths.diagnose(record.content, aftermath)
    if not _add_source(diagnosis["blame"], record):
        diagnosis["evidence"]["called"]["has_changed"] = True
    for place in (*diagnosis["related"], *diagnosis["blame"]["stack"]):
        _add_source(place, record)
    return _deaths.put_into_words(diagnosis)


def has_crashed(record: Record) -> bool:
    return record.signal not in (0, signal.SIGTERM)


def most_telling(records: Iterable[Record]) -> Record | None:
    """The first crash takes the others along, and the kernel kills the largest process."""

    def order(record: Record) -> tuple[int, float]:
        if has_crashed(record):
            return 0, record.ended_at
        if record.signal:
            return 2, record.active_at
        return (1 if record.has_trained or record.is_first_process else 3), -record.size

    return min(records, key=order, default=None)
