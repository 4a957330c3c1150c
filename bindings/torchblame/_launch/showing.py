"""Prints an uncaught error together with its report."""

import os
import sys
from collections.abc import Callable
from typing import Any

from torchblame._launch.report_file import is_specific
from torchblame._launch.screen import Screen, say
from torchblame._reports.attach import adds_to_traceback
from torchblame._reports.report import note_text, render


def show_alarm(
    screen: Screen,
    alarm: Exception,
    data: dict[str, Any],
    show: Callable[..., object],
    is_last: bool,
) -> None:
    prefix = f"torchblame.{type(alarm).__name__}: "
    if not _is_pythons_or_torchs(show):
        screen.expect(data, prefix, is_shared=True)
        show(type(alarm), alarm, alarm.__traceback__)
        screen.settle(data)
    elif not screen.show(data, prefix, is_shared=True) and is_last:
        say(prefix + reference_to(data))


def show_exception(
    screen: Screen,
    error: Exception,
    data: dict[str, Any],
    childs: dict[str, Any] | None,
    show: Callable[..., object],
    had_report: bool,
) -> None:
    remove_note(error, data)
    is_due = adds_to_traceback(data) and not (had_report and screen.has_shown(data))
    show(type(error), error, error.__traceback__)
    pointer = None
    if childs and not is_specific(data) and data["blame"]["rank"] is None:
        # A launcher's own lines are innocent, and the child has shown its report.
        pointer = f"a child process has failed: {_with_own_message(childs)}"
    elif is_due and not screen.show_again(data, "\ntorchblame: "):
        pointer = f"{data['message']}; another rank has shown the same fault"
    if pointer:
        say("\n" + note_text({"message": pointer}))


def remove_note(error: Exception, data: dict[str, Any]) -> None:
    notes = vars(error).get("__notes__")
    if isinstance(notes, list) and note_text(data) in notes:
        notes.remove(note_text(data))


def _with_own_message(data: dict[str, Any]) -> str:
    own = (data["evidence"]["error"] or {}).get("message")
    return f"{data['message']}: {own}" if own else str(data["message"])


def reference_to(data: dict[str, Any]) -> str:
    """Stands for a report that must not be printed twice."""
    blame = data["blame"]
    name = os.path.basename(blame["file"] or "")
    place = f" about line {blame['line']} of {name}" if blame["line"] else ""
    by = "" if blame["rank"] is None else ", by this rank or another"
    return render({"message": f"the report{place} has been shown already{by}"})


def _is_pythons_or_torchs(hook: object) -> bool:
    return hook is sys.__excepthook__ or getattr(hook, "__module__", "").startswith("torch.")
