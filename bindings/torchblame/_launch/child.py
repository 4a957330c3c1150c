"""Imported by ``torchblame.pth`` as a child of a watched program starts, or under TORCHBLAME."""

from torchblame._launch.processes import report_failures
from torchblame._util.imports import when_imported


def _start(_: object) -> None:
    from torchblame._launch.environment import watch

    watch()


when_imported("torch", _start)
when_imported("multiprocessing.process", report_failures)
