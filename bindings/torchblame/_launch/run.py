"""Watches one process of a run, and deals with its failure."""

import contextlib
import hashlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from torchblame._launch.report_file import ReportFile, is_specific
from torchblame._launch.settings import Settings
from torchblame._reports.attach import adds_to_traceback, logger, note_text, stored_report
from torchblame._reports.errors import AnomalyError, CheckError
from torchblame._reports.report import render

_active: "list[Run]" = []


def wants_colour(stream: TextIO) -> bool:
    is_terminal = getattr(stream, "isatty", bool)()
    return is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def have_threads_work() -> bool:
    """True while Python would still wait for another thread before it ends the process."""
    own = (threading.current_thread(), threading.main_thread())
    return any(not each.daemon and each not in own for each in threading.enumerate())


class Run:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_watching = self._awaits_threads = False
        # A process that fails may have run out of memory, and needs some for saying so.
        self.make_room: Callable[[], None] = lambda: None
        path = settings.report or os.path.join(settings.scratch, "report.json")
        self.file = ReportFile(path, settings.stale)
        _active[:] = [self]

    def watch(self, _torch: object = None) -> None:
        from torchblame._extension import C
        from torchblame._patches.scope import watch_for_good
        from torchblame._runtime import exiting

        if not self._is_watching:
            self._is_watching, self.make_room = True, C.lend_reserve
            watch_for_good(self._settings.options)
            exiting.show_failures_with(lambda error: self.fail(error, sys.__excepthook__))

    def finish(self) -> None:
        """Raises the harm that is still queued or held."""
        if self._is_watching:
            from torchblame._extension import C

            C.deliver_queued(True)
            C.settle_all()

    def finish_unless_threads_go_on(self) -> None:
        self._awaits_threads = have_threads_work()
        if not self._awaits_threads:
            self.finish()

    def finish_after_threads(self) -> bool:
        """Does what that has put off, and returns whether it has shown a failure."""
        try:
            if self._awaits_threads:
                self.finish()
        except Exception as alarm:
            self.fail(alarm, sys.__excepthook__)
            return True
        return False

    def held_alarm(self) -> AnomalyError | None:
        """An alarm that was still held as the program failed. That is then its first failure."""
        if self._is_watching:
            from torchblame._extension import C

            try:
                C.settle_after_failure(have_threads_work())
            except AnomalyError as alarm:
                alarm.__context__ = None
                return alarm.with_traceback(None)
        return None

    def store(self, error: BaseException, is_final: bool = False) -> dict[str, Any] | None:
        """Annotates the error that ends this process, and offers its report to the run's file."""
        self.make_room()
        try:
            from torchblame._runtime.annotate import annotate
        except ImportError:  # There is no torch, or no binary for it. The error may say just that.
            return None
        annotate(error)
        data = stored_report(error)
        if data is not None:
            try:
                if self._settings.report is None:
                    os.makedirs(self._settings.scratch, mode=0o700, exist_ok=True)
                self.file.offer(data, is_final and data["blame"]["rank"] is None)
            except OSError as cause:
                if self._settings.report is not None:  # Otherwise only a parent would have read it.
                    print(f"torchblame: cannot write the report: {cause}", file=sys.stderr)
        return data

    def _is_first_to_show(self, data: dict[str, Any]) -> bool:
        """Ranks that fail alike show one report between them."""
        if data["blame"]["rank"] is None:
            return True
        error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")
        is_shared = error_file.endswith("error.json")  # In ATTEMPT/RANK/, under torchrun.
        folder = Path(error_file).parent.parent if is_shared else Path(self._settings.scratch)
        fault = repr((data["kind"], data["blame"]["file"], data["blame"]["line"]))
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            try:
                (folder / f"shown-{hashlib.sha256(fault.encode()).hexdigest()}").touch(
                    exist_ok=False
                )
            except FileExistsError:
                return False
        return True

    def fail(self, error: Exception, show: Callable[..., object], is_final: bool = False) -> None:
        """Stores and shows an uncaught error. ``show`` is the hook that Python would have used."""
        self.make_room()
        if not isinstance(error, AnomalyError) and (alarm := self.held_alarm()):
            show(type(error), error, error.__traceback__)
            print(file=sys.stderr)
            error = alarm
        had_report = stored_report(error) is not None
        earlier = self.file.current()
        silenced, logger.disabled = logger.disabled, True  # A KeyError's is shown below instead.
        data = self.store(error, is_final)
        logger.disabled = silenced
        is_alarm = isinstance(error, AnomalyError | CheckError)
        if data is None or (is_alarm and not _is_pythons_or_torchs(show)):
            show(type(error), error, error.__traceback__)
            return
        colour = wants_colour(sys.stderr)
        shown = data
        if earlier and not is_specific(data) and data["blame"]["rank"] is None:
            # A launcher's own lines are innocent. The child's report is, or has been, shown.
            shown = {"message": f"a child process has failed: {earlier['message']}"}
            # The child's traceback has brought its report along, unless that was a KeyError's.
            childs_error = earlier["evidence"]["error"] or {}
            if "ProcessRaised" in type(error).__name__ and childs_error.get("type") == "KeyError":
                shown = earlier
        elif not data["remote"] and not self._is_first_to_show(data):
            shown = {"message": f"{data['message']}; another rank has shown the same fault"}
        if is_alarm:
            text = f"torchblame.{type(error).__name__}: {render(shown, colour)}"
        else:
            notes = vars(error).get("__notes__")
            if isinstance(notes, list) and note_text(data) in notes:
                notes.remove(note_text(data))
            show(type(error), error, error.__traceback__)
            if had_report and isinstance(error, KeyError) and not logger.hasHandlers():
                return
            if shown is data and not adds_to_traceback(data):
                return
            text = "\n" + note_text(shown, colour)
        print(text + "\n", end="", file=sys.stderr, flush=True)


def active_runs() -> list[Run]:
    """The run of this process, if it has one."""
    return _active[:]


def _is_pythons_or_torchs(hook: object) -> bool:
    return hook is sys.__excepthook__ or getattr(hook, "__module__", "").startswith("torch.")
