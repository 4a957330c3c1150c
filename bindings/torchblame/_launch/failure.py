"""The failure of a run, on which its processes agree through their scratch folder."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchblame._launch.locks import locked
from torchblame._launch.report_file import ReportFile, outranks, write_atomically
from torchblame._launch.screen import say_in_one_line


@dataclass
class _State:
    report: dict[str, Any] | None = None
    own_files: list[str] = field(default_factory=list)
    is_unanswered: bool = False  # It comes from a process whose exit status nobody reads.


class Failure:
    def __init__(self, scratch: str, report: str | None) -> None:
        self._path = Path(scratch, "failure.json")
        self._file = None if report is None else ReportFile(report)
        self._state = _State()  # It must do where no folder can be written to.

    def _read(self) -> _State:
        with contextlib.suppress(OSError, ValueError):
            self._state = _State(**json.loads(self._path.read_bytes()))
        return self._state

    @contextlib.contextmanager
    def _changing(self) -> Iterator[_State]:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
                stack.enter_context(locked(self._path.parent, os.O_RDONLY))
            yield self._read()
            with contextlib.suppress(OSError):
                write_atomically(self._path, vars(self._state))

    def report(self) -> dict[str, Any] | None:
        return self._read().report

    def is_unanswered(self) -> bool:
        return self._read().is_unanswered

    def offer(self, data: dict[str, Any], is_final: bool, is_unanswered: bool = False) -> None:
        """Stores a failure, unless another process of the run has stored a more telling one."""
        with self._changing() as state:
            is_final = is_final and data["blame"]["rank"] is None
            if is_best := state.report is None or outranks(data, state.report, is_final):
                state.report = data
            state.is_unanswered |= is_unanswered
            try:
                if self._file:
                    self._file.store(data, is_best, state.own_files)
            except OSError as cause:
                say_in_one_line(f"cannot write the report: {cause}")

    def withdraw(self) -> None:
        """The program has dealt with its child's failure, or has outlived a hang."""
        if self._file and self._read().own_files:
            with contextlib.suppress(OSError):
                self._file.set_own_reports_aside(self._state.own_files)
