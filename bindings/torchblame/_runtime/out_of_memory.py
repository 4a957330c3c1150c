"""Builds the report of an allocation that has failed, or of a process that keeps growing."""

import sys
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from torchblame._extension import C
from torchblame._introspect import heap, optimizers, paths, running, stores
from torchblame._introspect.frames import OURS, Frame, Owner, RawFrame, describe, owner_of
from torchblame._introspect.modules import state_of
from torchblame._introspect.paths import Root
from torchblame._introspect.syntax import Position
from torchblame._util.headroom import Headroom

SECONDS = 5.0  # The search for holders is cut off after this.
_SECONDS_IF_HEALTHY = 0.5


def type_name_of(error: BaseException) -> str:
    return "MemoryError" if isinstance(error, MemoryError) else type(error).__name__


def _outermost_first(frame: types.FrameType | None) -> list[types.FrameType]:
    """Our own frames are left out. They would close a cycle, which would keep the others alive."""
    frames = []
    while frame is not None:
        if not frame.f_code.co_filename.startswith(OURS):
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _living_frames(finished: Sequence[types.FrameType]) -> list[types.FrameType]:
    others = sys._current_frames()
    del others[threading.get_ident()]
    frames = [*_outermost_first(sys._getframe(1)), *finished]
    frames += [frame for top in others.values() for frame in _outermost_first(top)]
    return [each for each in dict.fromkeys(frames) if not each.f_code.co_filename.startswith(OURS)]


def _variables(frame: types.FrameType) -> Iterator[Root]:
    code = frame.f_code
    is_users = owner_of(code.co_filename, "") == Owner.USER
    function = None if code.co_name == "<module>" else code.co_name
    for name, value in C.variables_of(frame).items():
        yield Root(name, value, code.co_filename, function, is_users)


def _globals(namespace: dict[str, Any], prefix: str) -> Iterator[Root]:
    file = namespace.get("__file__")
    file = file if type(file) is str else ""
    for name, value in list(namespace.items()):
        yield Root(f"{prefix}{name}", value, file, None, not prefix)


class Program:
    """What `bindings/module/memory.cpp` asks about the program while it explains one error."""

    def __init__(
        self, finished: Sequence[types.FrameType], raw: Sequence[RawFrame], is_brief: bool = False
    ) -> None:
        """A brief search leaves out the globals of modules that have no running frame."""
        self._raw = raw
        frames = _living_frames(finished)
        variables = [root for frame in frames for root in _variables(frame)]
        own = [frame for frame in frames if owner_of(frame.f_code.co_filename, "") == Owner.USER]
        self._files = [frame.f_code.co_filename for frame in reversed(own)]
        namespaces = {id(frame.f_globals): frame.f_globals for frame in own}
        modules = {
            name: paths.own_attributes(module)
            for name, module in list(sys.modules.items())
            if issubclass(type(module), types.ModuleType)
        }
        self.barriers: list[object] = [sys.modules, *modules.values(), *frames]
        self.barriers += [frame.f_globals for frame in frames]
        self._others = [
            each for each in modules.items() if not is_brief and id(each[1]) not in namespaces
        ]
        # A name of the program's own is preferred, and `self` says least of all.
        first = [root for root in variables if root.is_users]
        first += [root for each in namespaces.values() for root in _globals(each, "")]
        rounds = [
            [root for root in first if root.name != "self"],
            [root for root in first if root.name == "self"],
            [root for root in variables if not root.is_users],
        ]
        self._roots = [root for each in rounds for root in each]
        self.rounds = [[root.value for root in each] for each in rounds]
        self.rounds += [list(namespace.values()) for _, namespace in self._others]

    def _root(self, number: int) -> Root:
        if number < len(self._roots):
            return self._roots[number]
        number -= len(self._roots)
        for (module, namespace), values in zip(self._others, self.rounds[3:], strict=True):
            if number < len(values):
                roots = _globals(namespace, module + ".")
                unnamed = Root(module, None, "", None, False)  # Another thread has rebound it.
                return next((root for root in roots if root.value is values[number]), unnamed)
            number -= len(values)
        raise IndexError(number)

    def state_of(self, modules: list[Module], owners: list[object]) -> tuple[list[object], ...]:
        """Parameters, buffers and optimizer state."""
        heap.adopt(modules)
        called = [each for each in owners if isinstance(each, Module)] + C.known_modules()
        parameters, buffers = state_of(called)
        stepping = [
            each for each in owners if isinstance(each, Optimizer) and "state" in vars(each)
        ]
        parameters += optimizers.all_parameters()
        return parameters, buffers, [t for each in stepping for *_, t in optimizers.state_of(each)]

    def failing_frames(self) -> list[Frame]:
        return describe(self._raw)

    def name_of(self, root: int, path: list[object]) -> str:
        return paths.name_of(self._root(root), path)

    def frames_to_assignment(self, root: int, path: list[object]) -> int:
        return running.frames_to_assignment(self._raw, self._root(root), path)

    def frames_to_comprehension(self) -> int:
        return running.frames_to_comprehension(self._raw)

    def store_into(
        self, root: int, path: list[object], is_container: bool, origins: list[list[Any]]
    ) -> tuple[Frame, bool] | None:
        stacks = [[Position(*row) for row in stack] for stack in origins]
        return stores.store_into(self._root(root), path, is_container, stacks, self._files)


def report_shortage(
    error: BaseException,
    message: str,
    finished: Sequence[types.FrameType],
    raw: Sequence[RawFrame],
    in_backward: bool,
) -> dict[str, Any]:
    program = Program(finished, raw)
    return C.report_out_of_memory(type_name_of(error), message, program, in_backward, SECONDS)


def report_growth(
    near: Headroom | None, growth: int, earlier: dict[str, int], is_brief: bool
) -> dict[str, Any] | None:
    """``earlier`` has the holders' sizes before that growth. The result is None during backward."""
    limit, left = (near.limit, near.left) if near else (None, None)
    seconds = SECONDS if near else _SECONDS_IF_HEALTHY
    return C.report_growth(Program((), (), is_brief), limit, left, growth, earlier, seconds)
