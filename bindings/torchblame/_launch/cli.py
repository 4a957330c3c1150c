"""``python -m torchblame``."""

import argparse
import os
import shutil
import sys
import threading
import traceback
from pathlib import Path
from typing import TextIO

from torchblame import __version__
from torchblame._launch import program, report_file
from torchblame._launch.flags import BadUsage, Parser, begin_run, own_rank, say_in_one_line
from torchblame._launch.lint import lint_lines
from torchblame._launch.processes import report_failures
from torchblame._launch.run import Run, have_threads_work, wants_colour
from torchblame._reports.report import Report, render
from torchblame._util.imports import when_imported


def _parser() -> Parser:
    parser = Parser(
        prog="torchblame",
        usage="%(prog)s [options] [-m] script [args ...]\n"
        "       %(prog)s --show REPORT [--format lint]",
        description="Runs a PyTorch program unchanged, and names the line that broke it.",
        epilog="Where the command cannot be changed, set TORCHBLAME=1 in its environment, and put "
        "the options of the run into TORCHBLAME_OPTIONS.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_run_flags()
    add("--show", metavar="REPORT", help="print a stored report, and run nothing")
    add("--format", choices=("text", "lint"), default="text", help="lint: lintrunner's JSON lines")
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _show(path: str, as_lint: bool) -> None:
    try:
        data = Report.from_dict(report_file.read(Path(path))).to_dict()
    except (OSError, ValueError, RecursionError) as error:
        raise BadUsage(f"cannot show {path}: {getattr(error, 'strerror', None) or error}") from None
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    print("\n".join(lint_lines(data)) if as_lint else render(data, wants_colour(sys.stdout)))


def _take_stdout() -> TextIO:
    """lintrunner reads all of stdout as JSON, so the program's own goes to stderr."""
    ours = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return ours


def _wait_for_threads() -> None:
    """Ends the main thread as Python would next, since the program runs until its threads end."""
    try:
        if have_threads_work():
            threading._shutdown()  # type: ignore[attr-defined]
    except BaseException as interrupt:  # Python too only shows this, and keeps the exit status.
        program.hide_our_frames(interrupt)
        traceback.print_exception(interrupt)


def _run(flags: argparse.Namespace) -> None:
    target, *arguments = flags.command
    if target.endswith(".json") and not flags.is_module:
        raise BadUsage(f"{target} is no script; to print a report, use --show {target}")
    try:
        start = program.load(target, arguments, flags.is_module)
    except OSError as error:
        raise BadUsage(f"cannot open {target}: {error.strerror}") from None
    settings, rank = begin_run(flags, target, is_own_command=True), own_rank()
    lint_output = _take_stdout() if flags.format == "lint" else None

    run, process = Run(settings), os.getpid()
    when_imported("torch", run.watch)
    when_imported("multiprocessing.process", report_failures)
    status: str | int | None = None
    try:
        try:
            start()
        except SystemExit as request:
            status = request.code
        _wait_for_threads()
        if not status:
            run.finish()
        elif alarm := run.held_alarm():
            run.fail(alarm, sys.excepthook, True)
    except Exception as error:
        run.make_room()
        status = 1
        run.fail(
            error.with_traceback(program.without_launcher(error.__traceback__)),
            sys.excepthook,
            True,
        )
        _wait_for_threads()
    except BaseException as interrupt:
        program.show_without_our_frames(interrupt)
        raise
    finally:
        failure = run.file.current()
        if os.getpid() == process:  # A child of `os.fork` comes back here too.
            shutil.rmtree(settings.scratch, ignore_errors=True)
            if not status and rank is None:
                run.file.remove()  # The program has dealt with its child's failure.
    if lint_output and status and failure:
        print(*lint_lines(failure), sep="\n", file=lint_output, flush=True)
        status = 0  # Any other status tells lintrunner that the linter itself is broken.
    sys.exit(status)


def _obey() -> None:
    parser = _parser()
    flags = parser.parse_args()
    if flags.command[:1] == ["--"]:
        del flags.command[0]
    if flags.show is not None:
        if flags.command:
            parser.error("--show runs no program")
        _show(flags.show, flags.format == "lint")
    elif flags.command:
        _run(flags)
    else:
        parser.error("no script was given")


def main() -> None:
    try:
        _obey()
    except BadUsage as error:
        say_in_one_line(str(error))
        sys.exit(2)
