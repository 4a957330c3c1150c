"""Imported by ``torchblame.pth`` as a child process of a watched program starts."""

from torchblame._launch.processes import report_failures
from torchblame._util.imports import when_imported


def _start(_: object) -> None:
    from torchblame._launch.run import watch_inherited

    watch_inherited()


when_imported("torch", _start)
when_imported("multiprocessing.process", report_failures)
