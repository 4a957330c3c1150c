"""Opens the record of a watched process, and that of each child that it forks."""

import faulthandler
import itertools
import json
import os
import signal
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect.modules import WRAPPED, WRAPPERS
from torchblame._launch import STARTED, records
from torchblame._launch.growth import Growth
from torchblame._launch.overhearing import identity_of
from torchblame._launch.settings import Settings
from torchblame._runtime import answers
from torchblame._runtime.own_errors import without_failing
from torchblame._util import headroom

_FORKS_BETWEEN_SWEEPS = 64
_FRAMES_TO_FORK = 4
_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_HOME = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_READER = (
    f"import sys; sys.path.append({_HOME!a}); from torchblame._launch.dying import main; main()"
)


def _reader_command(settings: Settings) -> list[bytes]:
    """In a frozen or an embedded Python, the executable is the program itself."""
    if getattr(sys, "frozen", False) or not os.path.basename(sys.executable).startswith("python"):
        return []
    given = json.dumps([settings.report, settings.scratch, identity_of(sys.__stderr__)])
    return [os.fsencode(each) for each in (sys.executable, "-P", "-c", _READER, given)]


class Recording:
    def __init__(self, settings: Settings, warn: Callable[[dict[str, Any]], object]) -> None:
        self._settings, self._warn, self._forks = settings, warn, 0
        self._counter = headroom.counter_of_kills()
        self._folders = records.folders()

    def begin(self) -> None:
        if self._settings.first_process == os.getpid():
            records.remove_old_records()
        command = _reader_command(self._settings)
        C.read_deaths_with(command, self._settings.first_process, Module, (*WRAPPED,), (*WRAPPERS,))
        self.open()
        # One that is written in Python lies in the interpreter too, and may let the process live.
        has_own_handlers = any(callable(signal.getsignal(each)) for each in _FATAL)
        C.take_signals(faulthandler.is_enabled() and not has_own_handlers)
        os.register_at_fork(
            after_in_child=lambda: without_failing(self._open_in_child),
            after_in_parent=lambda: without_failing(self._count_fork),
        )

    def open(self) -> None:
        settings = self._settings
        about = records.About.of_process(settings.run, settings.started_in, STARTED, self._counter)
        text, is_first = json.dumps(asdict(about)), settings.first_process == os.getpid()
        paths = (os.path.join(folder, records.name_for(settings.run)) for folder in self._folders)
        if any(C.open_record(os.fsencode(path), text, is_first) for path in paths):
            C.record_rank(answers.rank())
            C.record_growth(0, headroom.kills_in(self._counter) or 0, 0, None)
            C.call_on_growth(Growth(self._counter, self._warn).on_new_high)

    def _open_in_child(self) -> None:
        """A child that only runs a `preexec_fn` becomes another program, with no word to us."""
        frames = itertools.islice(traceback.walk_stack(sys._getframe()), _FRAMES_TO_FORK)
        if all(frame.f_code.co_qualname != "Popen._execute_child" for frame, _ in frames):
            self.open()

    def _count_fork(self) -> None:
        self._forks += 1
        if self._forks % _FORKS_BETWEEN_SWEEPS == 0:
            records.remove_old_records()
