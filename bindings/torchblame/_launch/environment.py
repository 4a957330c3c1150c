"""Watches a process that has no command line of ours, because its environment says so."""

import atexit
import os
import shlex
import shutil
import sys
from types import TracebackType

from torchblame._launch.flags import BadUsage, Parser, begin_run, say_in_one_line
from torchblame._launch.program import hide_our_frames
from torchblame._launch.run import Run, active_runs
from torchblame._launch.settings import Settings

_ON, _OFF = ("1", "true", "yes", "on"), ("", "0", "false", "no", "off")


def _remove_scratch(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # A child of `os.fork` runs this too.
        shutil.rmtree(folder, ignore_errors=True)


def _new_settings() -> Settings | None:
    """Begins a run if ``TORCHBLAME`` asks for one."""
    switch = os.environ.get("TORCHBLAME", "")
    if switch.strip().lower() in _OFF:
        return None
    if switch.strip().lower() not in _ON:
        raise BadUsage(f"TORCHBLAME must be 1 or 0, got {switch!r}")
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_run_flags()
    try:
        flags = parser.parse_args(shlex.split(os.environ.get("TORCHBLAME_OPTIONS", "")))
        settings = begin_run(flags, sys.argv[0] if sys.argv else "", is_own_command=False)
    except (BadUsage, ValueError) as error:
        raise BadUsage(f"TORCHBLAME_OPTIONS: {error}") from None
    atexit.register(_remove_scratch, settings.scratch, os.getpid())
    return settings


def _report_uncaught_errors(run: Run, is_first_process: bool) -> None:
    show, has_shown = sys.excepthook, False

    def hook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        nonlocal has_shown
        has_shown = True
        if isinstance(error, Exception):
            run.fail(error, show, is_first_process)
        else:
            hide_our_frames(error)
            show(kind, error, error.__traceback__)

    def catch_up() -> None:
        """The program may have put a hook of its own in the place of ours."""
        error, traceback = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
        # Test runners and shells leave errors here too, but they have caught them further in.
        is_uncaught = traceback and traceback.tb_frame.f_back is None and not hasattr(sys, "ps1")
        if is_uncaught and isinstance(error, Exception) and not has_shown:
            run.fail(error, lambda *_: None, is_first_process)

    sys.excepthook = hook
    atexit.register(catch_up)


def watch() -> None:
    """Called as torch's import ends. If watching cannot begin, the program must still run."""
    if active_runs() or Settings.is_declined():
        return
    try:
        inherited = Settings.inherited()
        if settings := inherited or _new_settings():
            run = Run(settings)
            run.watch()
            _report_uncaught_errors(run, inherited is None)
    except BadUsage as error:
        say_in_one_line(f"not watching: {error}")
        Settings.decline()
    except Exception as error:  # This process may have another torch than its parent.
        say_in_one_line(f"not watching process {os.getpid()}: {error}")
