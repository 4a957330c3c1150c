"""Carries the report of an exception out of a worker, inside torch's wrapper of it."""

import sys
from types import TracebackType
from typing import Any

from torchblame._introspect.frames import OURS
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._reports.attach import attach, stored_report
from torchblame._runtime import own_errors
from torchblame._runtime.annotate import report_of_error


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    if traceback is None:
        return None
    rest = _without_our_frames(traceback.tb_next)
    if traceback.tb_frame.f_code.co_filename.startswith(OURS + "_patches"):
        return rest
    return TracebackType(rest, traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno)


@wrapping
def _wrap_exception(original: Function) -> Function:
    def __init__(self: Any, exc_info: Any = None, *args: object, **kwargs: object) -> None:
        caught: Any = exc_info or sys.exc_info()
        kind, error, traceback = caught
        try:
            self._torchblame_report = stored_report(error) or report_of_error(error, traceback)
            traceback = _without_our_frames(traceback)
        except Exception as own:
            own_errors.count("the report of a worker's exception", own)
        original(self, (kind, error, traceback), *args, **kwargs)

    return __init__


@wrapping
def _reraise(original: Function) -> Function:
    def reraise(self: Any) -> None:
        try:
            original(self)
        except Exception as error:
            if report := getattr(self, "_torchblame_report", None):
                own_errors.without_failing(attach, error, report)
            raise

    return reraise


PATCHES = [
    Patch("torch._utils", "ExceptionWrapper.__init__", _wrap_exception, "errors in workers"),
    Patch("torch._utils", "ExceptionWrapper.reraise", _reraise, "errors in workers"),
]
