"""Watches one process of a run, and deals with its failure."""

import atexit
import os
import shutil
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchblame._launch.elastic import leave_error_file
from torchblame._launch.failure import Failure
from torchblame._launch.handlers import errors_of_handlers_held
from torchblame._launch.hangs import deliver_hang
from torchblame._launch.processes import is_pool_worker
from torchblame._launch.program import Exit
from torchblame._launch.raised import ALARMS, alarm_behind
from torchblame._launch.relatives import Relatives
from torchblame._launch.report_file import is_specific
from torchblame._launch.run_outlet import RunOutlet
from torchblame._launch.screen import fault_of, say
from torchblame._launch.settings import Settings
from torchblame._launch.showing import reference_to, remove_note, show_alarm, show_exception
from torchblame._launch.summary import Summary
from torchblame._reports.attach import adds_to_traceback, stored_report
from torchblame._reports.errors import AnomalyError
from torchblame._reports.outlet import set_outlet
from torchblame._reports.report import note_text

if TYPE_CHECKING:
    from torchblame._launch.handled import HandledErrors
    from torchblame._launch.waiting import Waiting

_active: "list[Run]" = []


def have_threads_work() -> bool:
    """True while Python would still wait for another thread before it ends the process."""
    own = (threading.current_thread(), threading.main_thread())
    return any(not each.daemon and each not in own for each in threading.enumerate())


class Run:
    def __init__(self, settings: Settings, is_first_process: bool) -> None:
        self._settings = settings
        self._first_process = os.getpid() if is_first_process else None
        self._stored: set[str] = set()  # These are the faults that this process has failed with.
        self._has_alarm = False  # One of them is an alarm, which must not end in status 0.
        self._has_hung = False
        os.register_at_fork(after_in_child=self._forget_failures)
        self._handled: HandledErrors | None = None  # It is set once the process is watched.
        self._waiting: Waiting | None = None
        self._outlet = RunOutlet(settings, self._fail_with_alarm)
        self._summary = None
        if settings.is_verbose:
            self._summary = Summary(settings, self._outlet.run_log, is_first_process)
        self._relatives = Relatives(settings.run)
        self.has_begun_to_fail = False
        self.has_good_status = False  # The program is known to end with status 0.
        self.keeps_status = False  # lintrunner needs status 0 after a failure.
        self.failure = Failure(settings.scratch, settings.report)
        # A process that fails may have run out of memory, and needs some for saying so.
        self.make_room: Callable[[], None] = lambda: None
        _active[:] = [self]
        set_outlet(self._outlet)
        atexit.register(self._close)

    def watch(self, _torch: object = None) -> None:
        from torchblame._extension import C
        from torchblame._launch import endings
        from torchblame._launch.handled import HandledErrors
        from torchblame._launch.recording import Recording
        from torchblame._launch.waiting import Waiting
        from torchblame._patches.scope import watch_for_good
        from torchblame._runtime import exiting
        from torchblame._runtime.own_errors import without_failing

        if self._handled is not None:
            return
        self._handled, self.make_room = HandledErrors(self._outlet.screen), C.lend_reserve
        watch_for_good(self._settings.options, is_of_run=True)
        exiting.show_failures_with(lambda error: self.fail(error, sys.__excepthook__))
        endings.call_before_os_exit(self._end_abruptly)
        recording = Recording(self._settings, self._outlet.warn_at_once)
        endings.call_around_exec(self.finish, recording.open)
        endings.call_on_sigterm(self._end_by_signal)
        without_failing(recording.begin)
        self._waiting = Waiting(self._settings, self._fail_with_hang, self._outlet.warn_at_once)
        self._report_errors_of_threads()
        if self._summary:
            self._summary.say_start()

    def _forget_failures(self) -> None:
        self._stored, self._has_alarm, self._has_hung = set(), False, False

    def is_first_process(self) -> bool:
        return self._first_process == os.getpid()

    def has_failed(self) -> bool:
        return self._has_alarm or (self.is_first_process() and self.failure.is_unanswered())

    def finish(self, is_dying: bool = False) -> bool:
        """Shows the harm that is still queued, held or lost, and says if the process has failed."""
        if self._handled is not None:
            from torchblame._runtime.exiting import show_pending_failures

            show_pending_failures()
        self._settle(is_dying)
        return self.has_failed()

    def _settle(self, is_dying: bool = False) -> None:
        self._outlet.raised.conclude()
        self._outlet.screen.settle_all()
        if self._waiting and not is_dying:
            self._waiting.finish(has_failed=bool(self._stored) or self._has_hung)

    def _close(self) -> None:
        """Runs after the program's own hooks, and after the last search for harm."""
        self._settle()
        if self.has_failed() and self._handled is not None and not self.keeps_status:
            from torchblame._extension import C

            C.fail_at_exit()
        elif self.has_good_status and self.is_first_process():
            self.failure.withdraw()
        # After Ctrl-C, Python ends the process by that signal, and no destructor runs.
        is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
        has_spoken = self._stored or self._has_hung or is_interrupted
        if has_spoken and self._handled is not None and not hasattr(sys, "ps1"):
            from torchblame._extension import C

            C.remove_record()  # A crash of what is left must not take the place of the failure.
        self._leave()

    def _leave(self, is_dying: bool = False) -> None:
        if self._summary:
            self._summary.say_end()
        # A rank may outlive the first process, which has then left the folder to it.
        is_last = self._has_hung and not self._relatives.has_living_rank()
        if self.is_first_process() or (is_last and not _is_alive(self._settings.first_process)):
            shutil.rmtree(self._settings.scratch, ignore_errors=True)
            if not is_dying:
                self._relatives.remove_dead()

    def _end_abruptly(self, status: int) -> bool:
        if status:
            self.note_failing_exit(Exit.here(status))
        has_failed = self.finish()
        self._leave()
        return has_failed

    def _end_by_signal(self) -> None:
        """Another rank's exit may end this one while its own alarm is still on its way up."""
        if isinstance(alarm := sys.exception(), ALARMS):
            self.fail(alarm, sys.__excepthook__)
        self.finish(is_dying=True)
        self._leave(is_dying=True)

    def note_failing_exit(self, exit: Exit) -> None:
        """The program exits with a status other than 0, perhaps while it handles an exception."""
        with errors_of_handlers_held():
            self._explain_exit(exit)

    def _explain_exit(self, exit: Exit) -> None:
        if alarm := alarm_behind(exit.handled) or self._held_alarm():
            self.fail(alarm, sys.__excepthook__, is_last=False)
            return
        data = self._handled.report_of_exit(exit) if self._handled else None
        if isinstance(exit.handled, Exception):
            death = self._hang_behind(exit.handled) or self._relatives.death_behind(
                exit.handled, data
            )
        else:
            death = (
                None
                if data and is_specific(data)
                else self._relatives.death_behind_exit(exit.status)
            )
        if death:
            self._fail_with_cause(death)
        elif data and fault_of(data) not in self._stored:
            is_childs = self._store(data) is not None and not is_specific(data)
            if adds_to_traceback(data) and not is_childs:
                self._outlet.screen.show(data, "\ntorchblame: ", data["blame"]["rank"] is not None)

    def _held_alarm(self) -> AnomalyError | None:
        """An alarm that was still held as the program failed. That is then its first failure."""
        if self._handled is not None:
            from torchblame._extension import C

            try:
                C.settle_after_failure(have_threads_work())
            except AnomalyError as alarm:
                alarm.__context__ = None
                return alarm.with_traceback(None)
        return None

    def _report_of(self, error: Exception) -> dict[str, Any] | None:
        try:
            from torchblame._runtime.annotate import annotate
        except ImportError:  # There is no torch, or no binary for it. The error may say just that.
            return None
        self._outlet.is_showing_failure = True  # A KeyError's report would be logged.
        annotate(error)
        self._outlet.is_showing_failure = False
        return stored_report(error)

    def _report_for_traceback(self, error: Exception) -> dict[str, Any] | None:
        """Others will print the error with its note, which a KeyError cannot have."""
        data = self._report_of(error)
        if data and isinstance(error, KeyError) and adds_to_traceback(data):
            self._outlet.screen.show(data, "torchblame: ", is_shared=True)
        return data

    def _store(self, data: dict[str, Any], alarm: object = None) -> dict[str, Any] | None:
        """Makes a report this process's failure, and returns that of a child if there is one."""
        earlier, is_first_failure = self.failure.report(), not self._stored
        childs = earlier if earlier and fault_of(earlier) not in self._stored else None
        is_alarm = data["kind"] in ("non_finite", "check", "device_fault", "finding")
        self._stored.add(fault_of(data))
        self._has_alarm |= is_alarm and not hasattr(sys, "ps1")  # A shell outlives its errors.
        if childs is None or is_specific(data):
            self._outlet.record("alarm" if is_alarm else "exception", data, alarm)
        is_final = self.is_first_process() and is_first_failure
        self.failure.offer(data, is_final, is_unanswered=is_alarm and is_pool_worker())
        if is_first_failure:
            leave_error_file(data)
        return childs

    def _fail_with_alarm(self, name: str, data: dict[str, Any]) -> None:
        self._store(data)
        self._outlet.screen.show(data, f"torchblame.{name}: ", is_shared=True)

    def _fail_with_cause(self, data: dict[str, Any]) -> None:
        """Another process has died or hangs, and this one has failed only because of that."""
        earlier = self.failure.report()
        if data["kind"] == "hang":
            self._fail_with_hang(data, is_after_traceback=True)
            return
        # gloo aborts a rank whose call does not fit those of the others.
        is_of_hang = earlier and earlier["kind"] == "hang" and not data["blame"]["line"]
        if earlier and (is_of_hang or fault_of(earlier) == fault_of(data)):
            if self.is_first_process() and not self._outlet.screen.has_shown(data):
                _point_back_to(earlier)
            return
        self._stored.add(fault_of(data))
        # A launcher may have killed the process because another one has failed.
        has_crashed = data["evidence"]["death"]["sender"] != "unknown"
        self.failure.offer(data, is_final=has_crashed and self.is_first_process())
        if self._outlet.screen.show(data, "\ntorchblame: ", is_shared=True):
            self._outlet.record("death", data)

    def _fail_with_hang(self, data: dict[str, Any], is_after_traceback: bool = False) -> None:
        self._has_hung = True
        is_news = deliver_hang(data, self._outlet.screen, self.failure, self._outlet.run_log)
        if not is_news and is_after_traceback and self.is_first_process():
            _point_back_to(data)

    def _hang_behind(self, error: Exception) -> dict[str, Any] | None:
        return self._waiting.hang_behind(error) if self._waiting else None

    def _report_errors_of_threads(self) -> None:
        show = threading.excepthook

        def hook(failure: threading.ExceptHookArgs) -> None:
            error = failure.exc_value
            alarm = alarm_behind(error)
            if isinstance(error, Exception) and alarm is None:
                data = self._report_for_traceback(error)
                if data and adds_to_traceback(data):
                    self._outlet.record("exception", data)
            show(failure)
            if alarm is not None:
                self.fail(alarm, sys.__excepthook__, is_last=False)

        threading.excepthook = hook

    def hand_on(self, error: Exception) -> None:
        """Takes the error that ends a child, whose traceback `multiprocessing` will pass on."""
        self.make_room()
        with errors_of_handlers_held():
            alarm = alarm_behind(error) or self._held_alarm()
            if alarm and (data := stored_report(alarm)):
                self.fail(alarm, sys.__excepthook__, is_last=False)
                alarm.args = (reference_to(data),)
            elif death := self._cause_elsewhere(error):
                self._fail_with_cause(death)
            elif data := self._report_for_traceback(error):
                self._store(data)

    def _cause_elsewhere(self, error: Exception) -> dict[str, Any] | None:
        """The error then loses its note, which would blame an innocent line."""
        if isinstance(error, ALARMS):
            return None
        hang = self._hang_behind(error)
        if not hang and not self._relatives.has_any_died():
            return None
        data = stored_report(error) or (
            None if isinstance(error, KeyError) else self._report_of(error)
        )
        if (death := hang or self._relatives.death_behind(error, data)) and data:
            remove_note(error, data)
        return death

    def fail(self, error: Exception, show: Callable[..., object], is_last: bool = True) -> None:
        """Stores and shows an uncaught error. ``show`` is the hook that Python would have used."""
        self.make_room()
        with errors_of_handlers_held():
            self.has_begun_to_fail = True
            self._fail(error, show, is_last)

    def _fail(self, error: Exception, show: Callable[..., object], is_last: bool) -> None:
        first = alarm_behind(error)
        if not isinstance(first, AnomalyError):
            first = self._held_alarm() or first
        if first is not None and first is not error:
            show(type(error), error, error.__traceback__)
            say("")
            error, show, is_last = first, sys.__excepthook__, False
        self._outlet.raised.release(error)
        had_report = stored_report(error) is not None
        if death := self._cause_elsewhere(error):
            show(type(error), error, error.__traceback__)
            self._fail_with_cause(death)
            return
        data = stored_report(error) or self._report_of(error)
        if data is None:
            show(type(error), error, error.__traceback__)
        elif isinstance(error, ALARMS):
            self._store(data, error)
            show_alarm(self._outlet.screen, error, data, show, is_last)
        else:
            show_exception(self._outlet.screen, error, data, self._store(data), show, had_report)


def active_runs() -> list[Run]:
    """The run of this process, if it has one."""
    return _active[:]


def _point_back_to(data: dict[str, Any]) -> None:
    say("\n" + note_text({"message": data["message"] + "; its report is above"}))


def _is_alive(process: int) -> bool:
    return os.path.exists(f"/proc/{process}/exe")
