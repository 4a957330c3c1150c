"""Lets a run speak at the ends of a process that pass Python's own hooks by."""

import contextlib
import functools
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from torchblame._extension import C
from torchblame._launch.program import is_at_our_work
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import uncompiled

_SECONDS_FOR_LAST_WORDS = 10
# The program would see a Python handler of SIGTERM itself, and some call the one that they find.
_LAST_WORDS = signal.SIGRTMAX - 3


def call_before_os_exit(end: Callable[[int], bool]) -> None:
    """``end`` gets the status, and says if the process has failed."""

    @uncompiled
    def choose_status(status: int) -> int:
        has_failed = without_failing(end, status)
        return status or int(bool(has_failed))

    C.call_before_os_exit(choose_status)


def call_around_exec(finish: Callable[[], object], go_on: Callable[[], object]) -> None:
    """``go_on`` is called if the process has not become another program after all."""
    C.call_around_exec(*(functools.partial(without_failing, each) for each in (finish, go_on)))


def call_on_sigterm(end: Callable[[], object]) -> None:
    has_begun = False

    @uncompiled
    def say_last_words(_signal: int, frame: FrameType | None) -> None:
        nonlocal has_begun
        if not C.is_terminating():
            return
        if not has_begun:
            has_begun = True
            C.terminate_within(_SECONDS_FOR_LAST_WORDS)
        # The signal comes again shortly, when the report that is under way is done.
        if not is_at_our_work(each for each, _ in traceback.walk_stack(frame or sys._getframe())):
            try:
                without_failing(end)
            finally:
                C.terminate_now()

    is_free = signal.getsignal(_LAST_WORDS) == signal.SIG_DFL
    if is_free and threading.current_thread() is threading.main_thread():
        with contextlib.suppress(OSError, ValueError):  # Valgrind, for one, reserves such signals.
            signal.signal(_LAST_WORDS, say_last_words)
            C.say_last_words_on(_LAST_WORDS)
