"""`multiprocessing` catches a child's error itself, so no exception hook sees it.

Every child of a watched program loads this, so it imports next to nothing.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def _runs() -> "list[Any]":
    """There is none until the process has imported torch."""
    return getattr(sys.modules.get("torchblame._launch.run"), "active_runs", list)()


def _reporting(function: "Callable[..., object]", *args: object) -> None:
    try:
        function(*args)
        for run in _runs():
            run.finish_unless_threads_go_on()
    except Exception as error:
        for run in _runs() if "torch" in sys.modules else ():
            run.store(run.held_alarm() or error)
        raise
    except KeyboardInterrupt as interrupt:
        from torchblame._launch.program import hide_our_frames

        hide_our_frames(interrupt)
        raise


def report_failures(module: "ModuleType") -> None:
    bootstrap = module.BaseProcess._bootstrap
    if bootstrap.__module__ == __name__:
        return

    def watched(process: "Any", *args: object, **kwargs: object) -> object:
        from functools import partial

        target = getattr(process, "_target", None)
        if getattr(target, "__module__", None) == "torch.multiprocessing.spawn":
            function, *rest = process._args  # It catches errors sooner still.
            process._args = (partial(_reporting, function), *rest)
        else:
            process.run = partial(_reporting, process.run)
        status = bootstrap(process, *args, **kwargs)  # It has waited for the threads.
        has_failed = any(run.finish_after_threads() for run in _runs())
        return status or int(has_failed)

    module.BaseProcess._bootstrap = watched
