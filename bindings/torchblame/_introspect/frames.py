"""From code objects and offsets to files, lines and source."""

import contextlib
import enum
import linecache
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType

from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect.callee import TORCH, callee_of
from torchblame._introspect.modules import names_along
from torchblame._introspect.nan_tests import names_a_test
from torchblame._introspect.rewritten import as_written, is_rewritten
from torchblame._introspect.source import Position, has_changed, position_at

RawFrame = tuple[CodeType, int, Module | None]

MODULE_CALL = Module._wrapped_call_impl.__code__
OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MAX_SOURCE = 20_000

C.set_known_folders(
    TORCH, OURS, os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("scripts") + os.sep
)

_cell_namers: list[Callable[[str], str | None]] = []


# These two mirror the enums of exceptions/report/frames.h.
class Owner(enum.IntEnum):
    USER = 0
    PACKAGE = 1
    FRAMEWORK = 2


class Role(enum.IntEnum):
    PLAIN = 0
    MODULE_CALL = 1
    BACKWARD_ENTRY = 2
    OPTIMIZER_STEP = 3
    CLOSURE = 4
    CHECKPOINT = 5


@dataclass(slots=True)
class Frame:
    file: str
    line: int
    function: str
    owner: Owner
    role: Role
    module: str | None = None
    source: str | None = None
    column: int | None = None
    end_column: int | None = None
    names_a_test: bool = False
    callee: str | None = None
    has_changed: bool = False


@contextlib.contextmanager
def naming_cells(name: Callable[[str], str | None]) -> Iterator[None]:
    """Lets a notebook name the cell of a file, as the file's own name says nothing."""
    _cell_namers.append(name)
    try:
        yield
    finally:
        _cell_namers.remove(name)


def owner_of(file: str, caller: str, function: str = "") -> Owner:
    return Owner(C.owner_of(file, caller, function))


def _role(code: CodeType, caller: str) -> Role:
    file = code.co_filename
    if code is MODULE_CALL:
        return Role.MODULE_CALL
    if not file.startswith(TORCH):
        is_called_back = caller.startswith(TORCH + "optim") and code.co_name != "step"
        return Role.CLOSURE if is_called_back or "closure" in code.co_name else Role.PLAIN
    return Role(C.role_in_torch(file.removeprefix(TORCH), code.co_qualname))


def describe_position(code: CodeType, position: Position, caller: str) -> Frame:
    running, code = code, as_written(code)
    file = code.co_filename
    line, end_line, column, end_column = position
    owner = owner_of(file, caller, code.co_name)
    frame = Frame(file, line or 0, code.co_qualname, owner, _role(code, caller))
    if frame.owner != Owner.FRAMEWORK and line:
        frame.names_a_test = names_a_test(code)
        # Dynamo's own instructions are at no position of the source.
        is_of_source = running is code or position in set(code.co_positions())
        frame.has_changed = is_of_source and has_changed(code, position)
    if frame.owner != Owner.FRAMEWORK and line and not frame.has_changed:
        linecache.checkcache(file)
        frame.source = linecache.getline(file, line).rstrip()[:_MAX_SOURCE] or None
        frame.column, frame.end_column = column, end_column if end_line == line else None
    if code.co_name == "<module>":
        frame.function = next(filter(None, (name(file) for name in _cell_namers)), frame.function)
    if not file.startswith("<"):
        frame.file = os.path.abspath(file)
    return frame


def _hide_compiled_frames(raw: Sequence[RawFrame], frames: list[Frame]) -> None:
    """Dynamo rewrites a function to call its graph, from a line that has nothing to do with it."""
    calls_graph = False
    for (code, _, _), frame in zip(reversed(raw), reversed(frames), strict=True):
        if calls_graph and is_rewritten(code):
            frame.owner = Owner.FRAMEWORK
        else:
            calls_graph = code.co_filename == TORCH + "_dynamo/eval_frame.py"


def _is_compilers(module: Module) -> bool:
    """Dynamo cuts the graph of a DDP model into modules of its own."""
    return type(module).__module__ == "torch._dynamo.backends.distributed" or any(
        name.startswith("compiled_submod_") for name in vars(module).get("_modules", ())
    )


def _name_callee(raw: Sequence[RawFrame], frames: list[Frame]) -> None:
    blamable = [place for place, frame in enumerate(frames) if frame.owner != Owner.FRAMEWORK]
    if not blamable:
        return
    line, *inside = (each[:2] for each in raw[blamable[-1] :])
    inside = [site for site in inside if not site[0].co_filename.startswith(OURS)]
    if inside or not frames[blamable[-1]].has_changed:
        frames[blamable[-1]].callee = callee_of(line, inside)


def describe(raw: Sequence[RawFrame], may_search: bool = True) -> list[Frame]:
    """Describes a stack, outermost first."""
    callers = ["", *(code.co_filename for code, _, _ in raw)]
    frames = [
        describe_position(code, position_at(code, offset), caller)
        for (code, offset, _), caller in zip(raw, callers, strict=False)
    ]
    _hide_compiled_frames(raw, frames)
    _name_callee(raw, frames)
    calls = [
        (frame, module)
        for frame, (_, _, module) in zip(frames, raw, strict=True)
        if module is not None and not _is_compilers(module)
    ]
    names = names_along([module for _, module in calls], may_search)
    for (frame, _), name in zip(calls, names, strict=True):
        frame.module = name
    return frames


def walk_traceback(traceback: TracebackType | None) -> Iterator[tuple[FrameType, int]]:
    while traceback is not None:
        yield traceback.tb_frame, traceback.tb_lasti
        traceback = traceback.tb_next


def raw_frame(frame: FrameType, offset: int) -> RawFrame:
    module = frame.f_locals.get("self") if frame.f_code is MODULE_CALL else None
    return frame.f_code, offset, module
