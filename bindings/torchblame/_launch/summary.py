"""What ``--verbose`` says as a process begins to be watched, and as it ends."""

import os
import sys

from torchblame._launch.run_log import RunLog
from torchblame._launch.screen import say_in_one_line
from torchblame._launch.settings import Settings

_NOUNS = {"forgiven": "forgiven step"}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _totals() -> tuple[int, int, int]:
    from torchblame._extension import C

    return C.backward_calls(), C.optimizer_steps(), C.own_errors()[0]


class Summary:
    def __init__(self, settings: Settings, run_log: RunLog, is_first_process: bool) -> None:
        self._settings, self._run_log, self._is_first = settings, run_log, is_first_process
        self._inherited: tuple[int, int, int] | None = None
        os.register_at_fork(after_in_child=self._count_anew)

    def _count_anew(self) -> None:
        self._is_first, self._inherited = False, self._inherited and _totals()
        self._run_log.counts.clear()

    def say_start(self) -> None:
        self._inherited = _totals()
        if not self._is_first:
            return
        parts = [f"watching process {os.getpid()}, with torch {sys.modules['torch'].__version__}"]
        if self._settings.project.file:
            parts.append(f"settings from {self._settings.project.file}")
        if self._run_log.path:
            parts.append(f"reports go to {self._run_log.path}")
        say_in_one_line("; ".join(parts))

    def say_end(self) -> None:
        """A child that has trained nothing and has met nothing, such as a loader's, is silent."""
        if self._inherited is None:
            if self._is_first:
                say_in_one_line(
                    f"process {os.getpid()} never imported torch, so it had no ops to watch"
                )
            return
        from torchblame._extension import C

        calls, steps, errors = (
            now - then for now, then in zip(_totals(), self._inherited, strict=True)
        )
        counts = self._run_log.counts.items()
        reported = [_counted(count, _NOUNS.get(event, event)) for event, count in counts]
        if not (self._is_first or calls or errors or reported):
            return
        own = f"{_counted(errors, 'error')} of its own (the first in {C.own_errors()[1]})"
        say_in_one_line(
            f"process {os.getpid()} saw {_counted(steps, 'optimizer step')} and "
            f"{_counted(calls, 'backward call')}, reported {', '.join(reported) or 'nothing'}, "
            f"and had {own if errors else 'no error of its own'}"
        )
