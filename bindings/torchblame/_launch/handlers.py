"""Keeps what the program's handlers of signals raise from cutting a report short."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torchblame._launch.program import hide_our_frames


class _Held:
    """The handler still runs at once, as it may have a checkpoint to save."""

    def __init__(self, handler: Callable[..., Any], raised: list[BaseException]) -> None:
        self.handler, self.raised = handler, raised

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if type(error) not in map(type, self.raised):  # A timer may fire many times.
                self.raised.append(error)


def _hold_all(raised: list[BaseException]) -> None:
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        # Ctrl-C must still end a process whose stderr blocks.
        if handler is signal.default_int_handler or isinstance(handler, _Held):
            continue
        if callable(handler):
            signal.signal(number, _Held(handler, raised))


def _release_all(raised: list[BaseException]) -> None:
    for number in signal.valid_signals():
        if isinstance(held := signal.getsignal(number), _Held) and held.raised is raised:
            signal.signal(number, held.handler)


def show_error_of_handler(error: Exception) -> None:
    hide_our_frames(error)
    with contextlib.suppress(Exception):
        traceback.print_exception(error, chain=False)


def _show_errors(raised: list[BaseException]) -> None:
    for each in raised:
        if isinstance(each, Exception):
            show_error_of_handler(each)


@contextlib.contextmanager
def errors_of_handlers_held() -> Iterator[None]:
    """Afterwards an exit is obeyed, and any other error is printed: the process fails anyway."""
    raised: list[BaseException] = []
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        _hold_all(raised)
    except Exception as error:  # That handler has run before it could be held.
        raised.append(error)
        _hold_all(raised)
    try:
        yield
    finally:
        so_far = raised[:]
        try:
            _show_errors(so_far)  # A handler that is free again could cut the printing short.
        finally:
            _release_all(raised)
        _show_errors(raised[len(so_far) :])
        for each in raised:
            if not isinstance(each, Exception):
                raise each
