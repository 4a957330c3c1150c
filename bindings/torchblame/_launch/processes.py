"""`multiprocessing` catches a child's error itself, so no exception hook sees it.

Every child of a watched program loads this, so it imports next to nothing.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any


def _reporting(function: "Callable[..., object]", *args: object) -> None:
    def runs() -> "list[Any]":  # There is none until the process has imported torch.
        return getattr(sys.modules.get("torchblame._launch.run"), "active_runs", list)()

    try:
        function(*args)
        for run in runs():
            run.finish()
    except Exception as error:
        for run in runs() if "torch" in sys.modules else ():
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
        return bootstrap(process, *args, **kwargs)

    module.BaseProcess._bootstrap = watched
