"""Gives a worker the record that the command line would, and reads it as if the worker had died."""

import functools
import os
from unittest import mock


@functools.cache
def open_record():
    """Returns the run that the record belongs to."""
    from torchblame._launch.recording import Recording
    from torchblame._launch.settings import begin_run

    with mock.patch.dict(os.environ):
        settings = begin_run({}, "", is_own_command=False)
    Recording(settings, warn=print).begin()
    return settings.run


def stale_facts():
    """Between programs no op, batch or request is under way, however the last one has ended."""
    from torchblame._launch.deaths import report_of_death
    from torchblame._launch.records import records_of

    (record,) = (each for each in records_of(open_record()) if each.process == os.getpid())
    report = report_of_death(record)
    death = report["evidence"]["death"]
    return [str(each) for each in (death["op"], death["request"], report["samples"]) if each]


def remove_records():
    from torchblame._launch.records import records_of

    for record in records_of(open_record()):
        record.remove()
