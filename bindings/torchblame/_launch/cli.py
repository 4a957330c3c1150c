"""``python -m torchblame``."""

import argparse
import os
import sys
import threading
import traceback
from typing import TextIO

from torchblame import __version__
from torchblame._launch import program
from torchblame._launch.flags import BadUsage, Parser
from torchblame._launch.handlers import show_error_of_handler
from torchblame._launch.last import show_last
from torchblame._launch.lint import lint_lines
from torchblame._launch.processes import report_failures
from torchblame._launch.run import Run, have_threads_work
from torchblame._launch.screen import say_in_one_line
from torchblame._launch.settings import begin_run
from torchblame._launch.show import show
from torchblame._util.imports import when_imported


def _parser() -> Parser:
    parser = Parser(
        prog="torchblame",
        usage="%(prog)s [options] [-m] script [args ...]\n"
        "       %(prog)s --show REPORT [--format lint]\n"
        "       %(prog)s --last [--report FILE]",
        description="Runs a PyTorch program unchanged, and names the line that broke it.",
        epilog="Where the command cannot be changed, set TORCHBLAME=1 in its environment, and put "
        "the options of the run into TORCHBLAME_OPTIONS. A project keeps its own under "
        "[tool.torchblame] in pyproject.toml.",
    )
    add = parser.add_argument
    add(
        "-m",
        dest="is_module",
        action="store_true",
        default=False,
        help="run a module, as python -m does",
    )
    parser.add_run_flags()
    add("--show", metavar="REPORT", default=None, help="print a stored report or log (- is stdin)")
    add(
        "--last",
        action="store_true",
        default=False,
        help="print the report of the latest run from this folder that died without a word",
    )
    add("--format", choices=("text", "lint"), default="text", help="lint: lintrunner's JSON lines")
    add("--version", action="version", version=f"%(prog)s {__version__}")
    add("command", nargs=argparse.REMAINDER, default=[], help=argparse.SUPPRESS)
    return parser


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


def _fail(run: Run, error: Exception) -> None:
    run.make_room()
    run.fail(error.with_traceback(program.without_launcher(error.__traceback__)), sys.excepthook)


def _run(flags: argparse.Namespace) -> None:
    target, *arguments = flags.command
    if target.endswith((".json", ".jsonl")) and not flags.is_module:
        raise BadUsage(f"{target} is no script; to print a report, use --show {target}")
    try:
        start = program.load(target, arguments, flags.is_module)
    except OSError as error:
        raise BadUsage(f"cannot open {target}: {error.strerror}") from None
    run = Run(begin_run(vars(flags), "" if flags.is_module else target, True), True)
    lint_output = _take_stdout() if flags.format == "lint" else None
    when_imported("torch", run.watch)
    when_imported("multiprocessing.process", report_failures)
    status: str | int | None = None
    try:
        start()
    except SystemExit as request:
        if status := request.code:
            run.note_failing_exit(program.Exit.of(request))
    except Exception as error:
        status = 1
        try:
            _fail(run, error)
        except Exception as later:  # A signal's handler has raised before it could be held.
            if not run.has_begun_to_fail:
                _fail(run, error)
            show_error_of_handler(later)
    except BaseException as interrupt:
        program.show_without_our_frames(interrupt)
        raise
    _wait_for_threads()
    if run.finish():
        status = status or 1
    run.has_good_status = not status
    if lint_output and status and (failure := run.failure.report()):
        print(*lint_lines(failure), sep="\n", file=lint_output, flush=True)
        run.keeps_status = True
        status = 0  # Any other status tells lintrunner that the linter itself is broken.
    sys.exit(status)


def _obey() -> None:
    try:
        flags = _parser().parse_args()
    except BadUsage as error:
        raise BadUsage(f"{error} (see torchblame --help)") from None
    if flags.command[:1] == ["--"]:
        del flags.command[0]
    if flags.show is not None and flags.command:
        raise BadUsage("--show runs no program")
    if flags.last and (flags.command or flags.show is not None):
        raise BadUsage("--last runs no program, and shows no other report")
    if flags.last:
        show_last(vars(flags).get("report"), flags.format == "lint")
    elif flags.show is not None:
        show(flags.show, flags.format == "lint")
    elif flags.command:
        _run(flags)
    else:
        raise BadUsage("no script was given (see torchblame --help)")


def main() -> None:
    try:
        _obey()
    except BadUsage as error:
        say_in_one_line(str(error))
        sys.exit(2)
