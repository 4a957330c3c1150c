"""`multiprocessing` catches a child's error itself, so no exception hook sees it.

Every child of a watched program loads this, so it imports next to nothing.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import ModuleType
    from typing import Any

_POOLS = ("multiprocessing.pool", "concurrent.futures.process")
_target_module = None


def is_pool_worker() -> bool:
    """Nobody reads the exit status of such a process."""
    return _target_module in _POOLS


def _runs() -> "list[Any]":
    """A child has none until it has imported torch."""
    runs: list[Any] = getattr(sys.modules.get("torchblame._launch.run"), "active_runs", list)()
    return runs if "torch" in sys.modules else []


def _reporting(function: "Callable[..., object]", *args: object) -> None:
    try:
        function(*args)
    except SystemExit as request:
        from torchblame._launch.program import Exit

        for run in _runs() if request.code else ():
            run.note_failing_exit(Exit.of(request))
        raise
    except Exception as error:
        for run in _runs():
            run.hand_on(error)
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

        global _target_module
        _target_module = getattr(getattr(process, "_target", None), "__module__", None)
        if _target_module == "torch.multiprocessing.spawn":
            function, *rest = process._args  # It catches errors sooner still.
            process._args = (partial(_reporting, function), *rest)
        else:
            process.run = partial(_reporting, process.run)
        return bootstrap(process, *args, **kwargs)

    module.BaseProcess._bootstrap = watched
