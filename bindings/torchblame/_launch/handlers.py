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


def show_error_of_handler(error: Exception) -> None:
    hide_our_frames(error)
    with contextlib.suppress(Exception):
        traceback.print_exception(error, chain=False)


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
        for number in signal.valid_signals():
            if isinstance(held := signal.getsignal(number), _Held) and held.raised is raised:
                signal.signal(number, held.handler)
        for each in raised:
            if not isinstance(each, Exception):
                raise each
            show_error_of_handler(each)
