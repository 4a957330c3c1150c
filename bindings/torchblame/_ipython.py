"""``%load_ext torchblame``."""

import contextlib
import functools
import sys
from typing import Any

from torchblame._api.checks import flush
from torchblame._api.scopes import detect_anomaly
from torchblame._introspect import frames
from torchblame._reports.errors import AnomalyError, CheckError
from torchblame._runtime.annotate import annotate

_loaded = contextlib.ExitStack()


def load(shell: Any) -> None:
    show = shell.showtraceback

    # `sys.excepthook` never fires in a notebook.
    @functools.wraps(show)
    def show_with_report(exc_tuple: Any = None, *args: object, **kwargs: object) -> None:
        error = (exc_tuple or sys.exc_info())[1]
        if isinstance(error, AnomalyError | CheckError):
            kwargs["exception_only"] = True  # The report has its own stack.
        annotate(error)
        show(exc_tuple, *args, **kwargs)

    def deliver_queued(_: object) -> None:
        try:
            flush()
        except (AnomalyError, CheckError):
            shell.showtraceback()

    def cell_name(file: str) -> str | None:
        name = shell.compile.format_code_name(file)
        return None if name is None else f"cell {name[1]}"

    _loaded.close()
    _loaded.enter_context(detect_anomaly())
    shell.showtraceback = show_with_report
    _loaded.callback(setattr, shell, "showtraceback", show)
    shell.events.register("post_run_cell", deliver_queued)
    _loaded.callback(shell.events.unregister, "post_run_cell", deliver_queued)
    if hasattr(shell.compile, "format_code_name"):
        _loaded.enter_context(frames.naming_cells(cell_name))


def unload(_shell: Any) -> None:
    _loaded.close()
