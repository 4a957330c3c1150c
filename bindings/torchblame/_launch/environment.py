"""Watches a process that has no command line of ours, because its environment says so."""

import atexit
import os
import sys
from types import TracebackType

from torchblame._launch.flags import BadUsage, flags_in_variable
from torchblame._launch.program import Exit, hide_our_frames
from torchblame._launch.run import Run, active_runs
from torchblame._launch.screen import say_in_one_line
from torchblame._launch.settings import Settings, begin_run

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def _new_settings() -> Settings | None:
    """Begins a run if ``TORCHBLAME`` asks for one."""
    switch = os.environ.get("TORCHBLAME", "")
    if switch.strip().lower() in _OFF:
        return None
    if switch.strip().lower() not in _ON:
        raise BadUsage(f"TORCHBLAME must be 1 or 0, got {switch!r}")
    flags = flags_in_variable(os.environ.get("TORCHBLAME_OPTIONS", ""))
    return begin_run(flags, sys.argv[0] if sys.argv else "", is_own_command=False)


def _report_uncaught_errors(run: Run) -> None:
    from torchblame._extension import C
    from torchblame._runtime.own_errors import without_failing

    show, has_shown, has_failing_exit = sys.excepthook, False, False

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        nonlocal has_shown
        if isinstance(error, Exception):
            run.fail(error, show)  # If a signal's handler raises first, `catch_up` does this.
            has_shown = True
        else:
            hide_our_frames(error)
            show(kind, error, error.__traceback__)

    def catch_up() -> None:
        """The program may have put a hook of its own in the place of ours."""
        error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        # Test runners and shells leave errors here too, but they have caught them further in.
        is_uncaught = traceback and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1")
        if is_uncaught and isinstance(error, Exception) and not has_shown:
            run.fail(error, lambda *_: None)
        run.has_good_status = not (is_uncaught or has_shown or has_failing_exit)

    def note_exit(request: SystemExit) -> None:
        nonlocal has_failing_exit
        if request.code:
            has_failing_exit = True
            without_failing(run.note_failing_exit, Exit.of(request))

    sys.excepthook = hook
    C.call_on_final_exit(note_exit)
    atexit.register(catch_up)


def watch() -> None:
    """Called as torch's import ends. If watching cannot begin, the program must still run."""
    if active_runs() or Settings.is_declined():
        return
    try:
        inherited = Settings.inherited()
        if settings := inherited or _new_settings():
            run = Run(settings, is_first_process=inherited is None)
            run.watch()
            _report_uncaught_errors(run)
    except BadUsage as error:
        say_in_one_line(f"not watching: {error}")
        Settings.decline()
    except Exception as error:  # This process may have another torch than its parent.
        say_in_one_line(f"not watching process {os.getpid()}: {error}")
