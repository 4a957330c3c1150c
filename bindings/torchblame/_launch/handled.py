"""Finds the exception behind the non-zero exit of a launcher that has caught it."""

import functools
import itertools
import time
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, MethodType
from typing import Any, cast

from torchblame._extension import C
from torchblame._introspect.frames import Owner, owner_of, walk_traceback
from torchblame._launch.processes import is_pool_worker
from torchblame._launch.program import Exit
from torchblame._launch.raised import ALARMS, chain_of
from torchblame._launch.report_file import is_specific
from torchblame._launch.screen import Screen
from torchblame._reports.attach import store_report, stored_report
from torchblame._runtime.annotate import detached_report
from torchblame._runtime.own_errors import without_failing

_TEST_RUNNERS = ("_pytest", "pluggy", "unittest", "doctest")
# A program that logs an exception in each step must not pay for a report each time.
_FREE_SECONDS, _SHARE_OF_TIME = 2, 0.01


def _is_from_users_code(error: Exception) -> bool:
    files = ["", *(frame.f_code.co_filename for frame, _ in walk_traceback(error.__traceback__))]
    return any(owner_of(file, caller) == Owner.USER for caller, file in itertools.pairwise(files))


def _report_behind(error: BaseException | None) -> dict[str, Any] | None:
    """A launcher may wrap the error in one of its own, or may only complain of its arguments."""
    chain = [(each, stored_report(each) or detached_report(each)) for each in chain_of(error)]
    telling = (data for _, data in chain if data and is_specific(data))
    own = (data for each, data in chain if data and _is_from_users_code(each))
    return next(telling, None) or next(own, None)


def _is_caught_by_test_runner(error: BaseException) -> bool:
    catcher = error.__traceback__.tb_frame.f_globals.get("__name__") if error.__traceback__ else ""
    return str(catcher).partition(".")[0] in _TEST_RUNNERS


def _errors_kept_in(frames: Iterable[FrameType]) -> Iterator[Exception]:
    """Click, for one, keeps a method of the error, and exits only after its ``except`` block."""
    for frame in frames:
        for value in C.variables_of(frame).values():
            kept = value.__self__ if type(value) is MethodType else value
            is_error = issubclass(type(kept), Exception)
            if (
                is_error
                and (start := cast(Exception, kept).__traceback__)
                and start.tb_frame is frame
            ):
                yield cast(Exception, kept)


class HandledErrors:
    """Keeps the report of the latest exception that was formatted, as that will be gone."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._latest: tuple[dict[str, Any] | None, int] = None, 0
        self._began, self._spent = time.monotonic(), 0.0
        original = traceback.TracebackException.__init__

        @functools.wraps(original)
        def __init__(formatted: Any, *args: Any, **kwargs: Any) -> None:
            original(formatted, *args, **kwargs)
            error = args[1] if len(args) > 1 else kwargs.get("exc_value")
            if kwargs.get("_seen") is None and isinstance(error, Exception):
                without_failing(self._note_formatted, error)

        traceback.TracebackException.__init__ = __init__  # type: ignore[method-assign,assignment]

    def _note_formatted(self, error: Exception) -> None:
        now, data = time.monotonic(), stored_report(error)
        if data and not isinstance(error, ALARMS):
            self._screen.expect(data, None)  # Its note is about to be printed.
            self._screen.settle_soon(data)
        is_affordable = self._spent < _FREE_SECONDS + _SHARE_OF_TIME * (now - self._began)
        if _is_caught_by_test_runner(error) or not (data or _is_from_users_code(error)):
            return  # Libraries format errors for their own ends.
        self._latest = (
            data or (_report_behind(error) if is_affordable else None),
            C.next_tick(),
        )
        if is_pool_worker() and self._latest[0]:
            store_report(error, self._latest[0])  # The pool pickles the error for its parent.
        self._spent += time.monotonic() - now

    def report_of_exit(self, exit: Exit) -> dict[str, Any] | None:
        if handled := exit.handled or next(_errors_kept_in(exit.frames), None):
            return _report_behind(handled)
        data, tick = self._latest
        return None if data is None or C.has_computed_since(tick) else data
