"""Imported by ``torchblame.pth`` as a child process of a watched program starts."""

from torchblame._imports import when_imported
from torchblame._launch.processes import report_failures


def _start(_: object) -> None:
    from torchblame._launch.run import watch_inherited

    watch_inherited()


when_imported("torch", _start)
when_imported("multiprocessing.process", report_failures)
