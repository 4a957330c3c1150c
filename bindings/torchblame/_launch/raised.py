"""Follows each alarm that has been raised, to see whether the program lets it get lost."""

import functools
import gc
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torchblame._launch.screen import fault_of
from torchblame._reports.attach import stored_report
from torchblame._reports.errors import AnomalyError, AnomalyWarning, CheckError
from torchblame._util.imports import when_imported

ALARMS = (AnomalyError, AnomalyWarning, CheckError)

_MAX_CHAIN = 8
_THREAD_START = vars(threading.Thread)["_bootstrap_inner"].__code__


@dataclass
class _Followed:
    alarm: "weakref.ref[BaseException]"
    data: dict[str, Any]
    depth_in_future: int | None = None  # Its traceback grows as the future's result is asked for.
    is_read: bool = False
    wrapper: BaseException | None = None  # It was raised from the alarm, and lies in the future.


def chain_of(error: BaseException | None) -> Iterator[Exception]:
    """An error, and those that it was raised from."""
    for _ in range(_MAX_CHAIN):
        if not isinstance(error, Exception):
            return
        yield error
        error = error.__cause__ or error.__context__


def alarm_behind(error: BaseException | None) -> Exception | None:
    alarms = (each for each in chain_of(error) if isinstance(each, ALARMS) and stored_report(each))
    return next(alarms, None)


def _depth_of(alarm: BaseException) -> int:
    return sum(1 for _ in traceback.walk_tb(alarm.__traceback__))


def _take_from_unread_tasks(alarm: BaseException) -> bool:
    """Reading it keeps asyncio from printing it once more as the interpreter is torn down."""
    future = getattr(sys.modules.get("asyncio"), "Future", ())
    tasks = [each for each in gc.get_objects() if issubclass(type(each), future)] if future else []
    unread = [each for each in tasks if each._log_traceback and each._exception is alarm]
    return bool([each.exception() for each in unread])


def _without_failing(work: Callable[..., object], *args: object, **kwargs: object) -> None:
    """A process that has not imported torch has no count of our own errors."""
    try:
        work(*args, **kwargs)
    except Exception as error:
        if own_errors := sys.modules.get("torchblame._runtime.own_errors"):
            own_errors.swallow("following an alarm", error)


def _after(owner: type, name: str, notice: Callable[..., object]) -> None:
    """Lets ``notice`` see the result and the arguments of each call of a method."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        _without_failing(notice, result, *args, **kwargs)
        return result

    setattr(owner, name, method)


def _before(owner: type, name: str, notice: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: object, **kwargs: object) -> object:
        _without_failing(notice, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, method)


class RaisedAlarms:
    """Calls ``show`` once the program is done with an alarm, and ``fail`` if that was lost.

    ``arrive`` gets each alarm that another process has put into a future of this one.
    """

    def __init__(
        self,
        arrive: Callable[[BaseException, dict[str, Any]], object],
        show: Callable[[dict[str, Any]], object],
        fail: Callable[[str, dict[str, Any]], object],
    ) -> None:
        self._arrive, self._show, self._fail = arrive, show, fail
        self._forget_all()
        os.register_at_fork(after_in_child=self._forget_all)
        for kind in ALARMS:
            kind.__del__ = lambda alarm: _without_failing(self._judge, alarm)  # type: ignore[union-attr]
        when_imported("concurrent.futures._base", self._watch_futures)
        when_imported("multiprocessing.pool", self._watch_pools)
        when_imported("asyncio.base_events", self._watch_tasks)

    def _forget_all(self) -> None:
        self._followed: dict[int, _Followed] = {}
        self._unread: dict[str, tuple[str, dict[str, Any]]] = {}
        self._read: set[str] = set()

    def follow(self, alarm: BaseException, data: dict[str, Any]) -> None:
        self._followed[id(alarm)] = _Followed(weakref.ref(alarm), data)

    def release(self, alarm: BaseException) -> None:
        """The alarm ends the process, and so is not lost."""
        if followed := self._followed.pop(id(alarm), None):
            self._read.add(fault_of(followed.data))

    def in_flight(self) -> list[BaseException]:
        return [alarm for each in list(self._followed.values()) if (alarm := each.alarm())]

    def conclude(self) -> None:
        for alarm in self.in_flight():
            self._judge(alarm, _take_from_unread_tasks(alarm))
        # Of several tasks that fail alike, `map` and its kin raise only the first.
        for fault in [each for each in self._unread if each not in self._read]:
            self._fail(*self._unread.pop(fault))

    def _judge(self, alarm: BaseException, is_lost: bool = False) -> None:
        followed = self._followed.pop(id(alarm), None)
        if followed is None:
            return
        data, outermost = followed.data, alarm.__traceback__
        if is_lost or (outermost and outermost.tb_frame.f_code is _THREAD_START):
            self._fail(type(alarm).__name__, data)
            return
        self._show(data)
        if (
            followed.depth_in_future == _depth_of(followed.wrapper or alarm)
            and not followed.is_read
        ):
            self._unread.setdefault(fault_of(data), (type(alarm).__name__, data))
        elif followed.depth_in_future is not None:
            self._read.add(fault_of(data))

    def _put_in_future(self, error: Any, is_read: bool = False) -> None:
        if (alarm := alarm_behind(error)) is None or (data := stored_report(alarm)) is None:
            return
        if id(alarm) not in self._followed:
            self._arrive(alarm, data)  # Another process has raised it.
        followed = self._followed[id(alarm)]
        if error is not alarm:
            # We cannot tell when a wrapper is freed, so one for each line is kept to the end.
            kept = (each.data for each in list(self._followed.values()) if each.wrapper)
            if fault_of(data) in map(fault_of, kept):
                return
            followed.wrapper = error
        followed.depth_in_future, followed.is_read = _depth_of(error), is_read

    def _note_read(self, error: Any, *_: object, **__: object) -> None:
        if followed := self._followed.get(id(alarm_behind(error))):
            followed.is_read = True

    def _watch_futures(self, module: ModuleType) -> None:
        _before(module.Future, "set_exception", lambda _, exception: self._put_in_future(exception))
        _after(module.Future, "exception", self._note_read)

    def _watch_pools(self, module: ModuleType) -> None:
        def notice(result: object, _index: object, outcome: tuple[bool, object]) -> None:
            if not outcome[0]:
                self._put_in_future(outcome[1], bool(getattr(result, "_error_callback", None)))

        for name in ("ApplyResult", "MapResult", "IMapIterator", "IMapUnorderedIterator"):
            _before(getattr(module, name), "_set", notice)

    def _watch_tasks(self, module: ModuleType) -> None:
        def notice(_result: object, _loop: object, context: dict[str, Any]) -> None:
            # The collector may have finalised the alarm before its task.
            alarm = alarm_behind(context.get("exception"))
            if alarm is not None and (data := stored_report(alarm)):
                self._fail(type(alarm).__name__, data)

        _after(module.BaseEventLoop, "call_exception_handler", notice)
