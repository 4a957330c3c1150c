"""Makes the stack on which a node would have run, had its function not been compiled."""

import dis
import functools
import itertools
from collections.abc import Container, Sequence
from types import CodeType

import torch
from torch.nn import Module

from torchblame._extension import C
from torchblame._graphs.tracing import Site
from torchblame._introspect.callee import TORCH
from torchblame._introspect.frames import MODULE_CALL, RawFrame
from torchblame._introspect.modules import Path, descendants, state_of
from torchblame._introspect.rewritten import as_written, is_resumed, is_rewritten
from torchblame._introspect.source import Position

_IN_MODULE_CALL = len(MODULE_CALL.co_code) - 2


def _callers_of_graph(live: Sequence[RawFrame]) -> list[RawFrame]:
    """The frames outside the function that a graph was traced from, or is being traced from."""
    codes = [code for code, _, _ in live]
    compiling = (
        i for i, code in enumerate(codes) if code.co_filename == TORCH + "_dynamo/convert_frame.py"
    )
    running = (i for i in reversed(range(len(codes))) if is_rewritten(codes[i]))
    return list(live[: next(itertools.chain(compiling, running), len(live))])


@functools.lru_cache(maxsize=16)
def _instructions_of(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))[::-1]


@functools.lru_cache(maxsize=4096)
def _offset_in(code: CodeType, position: Position, instruction: str) -> int:
    """Dynamo's own offsets are those of its copy of the instructions."""

    def likeness(each: dis.Instruction) -> tuple[bool, bool, bool]:
        line = each.positions and each.positions.lineno
        return each.positions == position, line == position[0], each.opname == instruction

    return max(_instructions_of(code), key=likeness).offset


class Stacks:
    """The stacks for the nodes of one call."""

    def __init__(self, live: Sequence[RawFrame], storages: Container[int]) -> None:
        """``storages`` are those of the call's real inputs."""
        self.of_call = list(live)
        self._callers = _callers_of_graph(live)
        self._storages = storages
        self._trees: dict[int, dict[int, Module | None]] = {}

    def at(self, site: Site) -> list[RawFrame]:
        if not site:
            return self.of_call
        callers = self._callers
        if is_resumed(site[0].code):  # The earlier parts of the function are still on the stack.
            resumed = as_written(site[0].code)
            while (
                callers and is_rewritten(callers[-1][0]) and as_written(callers[-1][0]) is resumed
            ):
                is_first_part = not is_resumed(callers[-1][0])
                callers = callers[:-1]
                if is_first_part:
                    break
        return callers + self.frames_of(site)

    def frames_of(self, site: Site, first: int = 0) -> list[RawFrame]:
        """The frames of a site from the one at ``first`` on, with the calls of their modules."""
        traced = [frame.module() if frame.module else None for frame in site]
        root = next((module for module in traced if module is not None), None)
        running = self._running_module()
        frames: list[RawFrame] = []
        for frame, module in list(zip(site, traced, strict=True))[first:]:
            if root is not None and module is not None:
                live = self._live_modules(root).get(id(module))
                if live is not None and live is not running:
                    frames.append((MODULE_CALL, _IN_MODULE_CALL, running := live))
            if frame.code is not MODULE_CALL and not frame.code.co_filename.startswith(
                TORCH + "_dynamo/"
            ):
                code = as_written(frame.code)
                frames.append((code, _offset_in(code, frame.position, frame.instruction), None))
        return frames

    def _running_module(self) -> Module | None:
        module = next((each for _, _, each in reversed(self._callers) if each is not None), None)
        return None if module is None else vars(module).get("_modules", {}).get("_orig_mod", module)

    def _is_of_this_call(self, module: Module) -> bool:
        weights = [
            each for each in itertools.chain(*state_of([module])) if isinstance(each, torch.Tensor)
        ]
        return not weights or any(C.storage_id(each) in self._storages for each in weights)

    def _live_modules(self, root: Module) -> dict[int, Module | None]:
        """One graph serves all modules of a class, so the traced ones may not be this call's."""
        if id(root) not in self._trees:
            running = self._running_module()
            same_class = [running] if running is not None and type(running) is type(root) else []
            live_root = next(filter(self._is_of_this_call, [*same_class, root]), None)
            by_path: dict[Path, Module] = (
                {} if live_root is None else dict(descendants(live_root).values())
            )
            self._trees[id(root)] = {
                traced: by_path.get(path) for traced, (path, _) in descendants(root).items()
            }
        return self._trees[id(root)]
