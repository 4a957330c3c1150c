"""Runs a script or a module as Python itself would."""

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterable
from traceback import walk_stack, walk_tb
from types import FrameType, ModuleType, TracebackType
from typing import NamedTuple, Self

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAUNCHERS = (os.path.dirname(__file__), "<frozen runpy>", runpy.__file__)
_REPORTING = tuple(_OURS + each for each in ("_runtime", "_launch/run", "_launch/screen"))


class Exit(NamedTuple):
    """How a program has asked to exit: while it handled this exception, and from these frames."""

    handled: BaseException | None
    frames: list[FrameType]  # The innermost comes first.
    status: object

    @classmethod
    def of(cls, request: SystemExit) -> Self:
        frames = [frame for frame, _ in walk_tb(request.__traceback__)]
        return cls(request.__context__, frames[::-1], request.code)

    @classmethod
    def here(cls, status: int) -> Self:
        return cls(sys.exception(), [frame for frame, _ in walk_stack(sys._getframe())], status)


def load(target: str, arguments: list[str], is_module: bool) -> Callable[[], None]:
    """Returns the function that runs the program. Raises OSError if it cannot be read."""
    path = os.path.abspath(target)
    is_file = not is_module and pkgutil.get_importer(path) is None
    source, home = b"", os.getcwd() if is_module else path
    if is_file:
        home = os.path.dirname(os.path.realpath(path))
        with open(target, "rb") as file:
            source = file.read()

    def run() -> None:
        # For good, not only while the program's top level runs: threads and atexit hooks go on.
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv[:] = ["-m" if is_module else target, *arguments]
        if not sys.flags.safe_path:
            sys.path[0] = home
        elif not is_file and not is_module:
            sys.path.insert(0, home)
        if is_file:
            loader = importlib.machinery.SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(source, path, "exec", dont_inherit=True), vars(main))
        else:
            runpy._run_module_as_main(target if is_module else "__main__", is_module)  # type: ignore[attr-defined]

    return run


def without_launcher(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_code.co_filename.startswith(_LAUNCHERS):
        traceback = traceback.tb_next
    return traceback


def is_at_our_work(frames: Iterable[FrameType]) -> bool:
    """True if one of the frames is making or delivering a report."""
    return any(each.f_code.co_filename.startswith(_REPORTING) for each in frames)


def hide_our_frames(error: BaseException) -> None:
    """Takes torchblame and its launcher out of the traceback of an error, and of its context."""
    seen: set[int] = set()
    each: BaseException | None = error
    while each is not None and id(each) not in seen:
        seen.add(id(each))
        kept, entry = [], without_launcher(each.__traceback__)
        while entry is not None:
            if not entry.tb_frame.f_code.co_filename.startswith(_OURS):
                kept.append(entry)
            entry = entry.tb_next
        traceback = None
        for entry in reversed(kept):
            traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        each = each.with_traceback(traceback).__context__


def show_without_our_frames(interrupt: BaseException) -> None:
    """For an interrupt that is raised on, so that Python ends the process as it would have."""
    show = sys.excepthook
    hide_our_frames(interrupt)
    traceback = interrupt.__traceback__

    def hook(kind: type[BaseException], error: BaseException, given: TracebackType | None) -> None:
        shown = traceback if error is interrupt else given
        show(kind, error.with_traceback(shown), shown)

    sys.excepthook = hook
