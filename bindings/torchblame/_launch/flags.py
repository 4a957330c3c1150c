"""The flags of a run, which come from the command line or from ``TORCHBLAME_OPTIONS``."""

import argparse
import os
import sys
from typing import NoReturn

from torchblame._launch.report_file import ReportFile
from torchblame._launch.settings import Settings
from torchblame._util.options import Options


class BadUsage(Exception):
    """Its message names the flag or the file that cannot be used."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadUsage(f"{message} (see torchblame --help)")

    def add_run_flags(self) -> None:
        add = self.add_argument
        add("--report", metavar="FILE", help="write the report as JSON if the run fails")
        Options.add_flags(self)
        add("--native-frames", action="store_true", help="continue tracebacks into C++")


def say_in_one_line(text: str) -> None:
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    print(f"torchblame: {escaped}", file=sys.stderr)


def own_rank() -> str | None:
    return os.environ.get("RANK") if "WORLD_SIZE" in os.environ else None


def _prepare_report(path: str, script: str, is_own_command: bool) -> tuple[str, str | None]:
    """The full path, and the identity of an earlier run's file that has been left there."""
    full_path = os.path.realpath(os.path.expanduser(path))
    if full_path == os.path.realpath(script) or full_path.endswith(".py"):
        raise BadUsage(f"cannot write the report to {path}: that would replace a program")
    file, rank = ReportFile(full_path), own_rank()
    try:
        file.check_writable()
        # Otherwise the file may be that of an earlier command of the job, and must not be lost.
        if is_own_command:
            file.remove(None if rank == "0" else rank)
            return full_path, None
    except OSError as error:
        if is_own_command or not isinstance(error, FileNotFoundError):
            raise BadUsage(f"cannot write the report to {path}: {error.strerror}") from None
        say_in_one_line(f"--report {path} can be written only once the job has made its folder")
    return full_path, file.identity()


def _temporary_folder() -> str:
    """`tempfile` would write a file to find out, and would fix its answer for the program too."""
    named = (os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))
    usable = (each for each in named if each and os.access(each, os.W_OK | os.X_OK))
    return os.path.abspath(next(usable, "/tmp"))


def begin_run(flags: argparse.Namespace, script: str, is_own_command: bool) -> Settings:
    """Makes the settings of a new run, and passes them on to the processes that it will start."""
    report, stale = None, None
    if flags.report is not None:
        report, stale = _prepare_report(flags.report, script, is_own_command)
    scratch = os.path.join(_temporary_folder(), f"torchblame-{os.urandom(12).hex()}")
    settings = Settings(Options.taken_from(flags), report, scratch, stale)
    settings.export()
    if flags.native_frames:
        os.environ["TORCHBLAME_NATIVE_FRAMES"] = "1"
    return settings
