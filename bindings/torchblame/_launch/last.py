"""``--last``, which reads the record of a run that has died without a word."""

import os
import sys
import time

from torchblame._launch import STARTED_IN
from torchblame._launch.deaths import most_telling
from torchblame._launch.flags import BadUsage
from torchblame._launch.hangs import report_of_end
from torchblame._launch.records import Record, records_of
from torchblame._launch.report_file import ReportFile
from torchblame._launch.run_log import RunLog
from torchblame._launch.screen import say_in_one_line
from torchblame._launch.show import print_reports


def _latest_death() -> Record | None:
    runs: dict[str, list[Record]] = {}
    for record in sorted(records_of(), key=lambda each: -each.wall_time):
        if record.about.started_in == STARTED_IN:
            runs.setdefault(record.about.run, []).append(record)
    for records in runs.values():
        # The workers of a process that has been killed go on for some seconds.
        dead = [each for each in records if each.is_dead()]
        if dead and all(each.is_worker or each in dead for each in records):
            return most_telling(dead)
    return None


def show_last(report: str | None, as_lint: bool) -> None:
    if (record := _latest_death()) is None:
        say_in_one_line("no run that was started in this folder has died without a word")
        sys.exit(1)
    data = report_of_end(record, is_all_over=True)
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(record.wall_time))
    doubt = "" if record.is_in_sight else ", in another container, where it may only be idle"
    say_in_one_line(f"process {record.process} was last heard of at {when}{doubt}")
    print_reports([data], as_lint)
    if report is None:
        return
    path = os.path.realpath(os.path.expanduser(report))
    try:
        ReportFile(path).store(data, is_best=True, own=[])
    except OSError as error:
        raise BadUsage(f"cannot write the report to {report}: {error.strerror}") from None
    RunLog(path).append(data["kind"], data)
