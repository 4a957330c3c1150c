"""Makes the report of a dead process from its record."""

import json
import signal
import time
from collections.abc import Iterable
from typing import Any

from torchblame._launch.records import Record
from torchblame._launch.sources import worded
from torchblame._util.headroom import kills_in


def report_of_death(record: Record, seen_signal: int = 0) -> dict[str, Any]:
    from torchblame import _deaths

    kills = kills_in(record.about.counter_of_kills) if record.about.is_of_this_boot else None
    aftermath = {
        "signal": record.signal_of_zombie() or seen_signal,
        "kills_for_memory": max((kills or 0) - record.kills_for_memory, 0),
        "seconds_since": time.time() - record.wall_time,
        "search": json.loads(record.search) if record.search else None,
    }
    return worded(_deaths.diagnose(record.content, aftermath), record.about)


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
