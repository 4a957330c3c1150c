"""The settings of a run, which its first process tells the processes that the program starts."""

import json
import os
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Self

from torchblame._launch import STARTED_IN
from torchblame._launch.flags import BadUsage, Flags, outranking
from torchblame._launch.project import Project, find_project
from torchblame._launch.report_file import ReportFile, own_rank
from torchblame._launch.screen import say_in_one_line
from torchblame._util.options import Options

_VARIABLE = "TORCHBLAME_RUN"


@dataclass(frozen=True)
class Settings:
    options: Options
    project: Project
    report: str | None
    scratch: str  # The processes of the run may make this folder, and share it.
    is_verbose: bool
    first_process: int
    started_in: str

    @property
    def run(self) -> str:
        """This tells the run from all others."""
        return self.scratch.rpartition("-")[2]

    def export(self) -> None:
        os.environ[_VARIABLE] = json.dumps(asdict(self))

    @staticmethod
    def decline() -> None:
        """Tells this process's children that there is no run, and that it has said why."""
        os.environ[_VARIABLE] = ""

    @staticmethod
    def is_declined() -> bool:
        return os.environ.get(_VARIABLE) == ""

    @classmethod
    def inherited(cls) -> Self | None:
        text = os.environ.get(_VARIABLE)
        if text is None:
            return None
        given = json.loads(text)
        return cls(Options(**given.pop("options")), Project(**given.pop("project")), **given)


def _prepare_report(path: str, script: str, is_strict: bool) -> str | None:
    """The full path. Only on the command line does a path that cannot be used stop the job."""
    try:
        full_path = os.path.realpath(os.path.join(STARTED_IN, os.path.expanduser(path)))
        if full_path == os.path.realpath(os.path.join(STARTED_IN, script)) or full_path.endswith(
            ".py"
        ):
            raise OSError(0, "that would replace a program")
        if not is_strict and not os.path.lexists(os.path.dirname(full_path)):
            say_in_one_line(
                f"--report {path} can be written only in a folder that does not exist yet; "
                "the first report makes it"
            )
            return full_path
        file, rank = ReportFile(full_path), own_rank()
        file.check_writable()
        file.set_earlier_reports_aside(None if rank == "0" else rank)
    except OSError as error:
        problem = f"cannot write the report to {path}: {error.strerror}"
        if is_strict:
            raise BadUsage(problem) from None
        say_in_one_line(f"{problem}; the job is watched without that")
        return None
    return full_path


def _temporary_folder() -> str:
    """`tempfile` would write a file to find out, and would fix its answer for the program too."""
    named = (os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP"))
    usable = (each for each in named if each and os.access(each, os.W_OK | os.X_OK))
    return os.path.abspath(next(usable, "/tmp"))


def begin_run(given: Flags, script: str, is_own_command: bool) -> Settings:
    """Makes the settings of a new run, and passes them on to the processes that it will start."""
    project, of_project = find_project(script, Path(STARTED_IN))
    flags: Flags = {"max_skips": "auto"} | outranking(given, of_project)
    report = None
    for source, is_strict in ((given, is_own_command), (of_project, False)):
        if report is None and "report" in source:
            report = _prepare_report(source["report"], script, is_strict)
    options = Options(
        **{each.name: flags[each.name] for each in fields(Options) if each.name in flags}
    )
    scratch = os.path.join(_temporary_folder(), f"torchblame-{os.urandom(12).hex()}")
    settings = Settings(
        options, project, report, scratch, bool(flags.get("verbose")), os.getpid(), STARTED_IN
    )
    settings.export()
    if flags.get("native_frames"):
        os.environ["TORCHBLAME_NATIVE_FRAMES"] = "1"
    return settings
