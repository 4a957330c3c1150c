"""The user's line as it was at trace time, as a string that a graph can carry."""

import functools
import json
import sys
import warnings
from typing import Any

from torchblame._compile import dynamo
from torchblame._extension import C
from torchblame._graphs.tracing import module_of, traced_frames
from torchblame._introspect.frames import Frame, describe, describe_position
from torchblame._introspect.modules import names_along


def _traced_stack() -> list[Frame]:
    traced = traced_frames()
    frames = [
        describe_position(each.f_code, tuple(each.current_instruction.positions), "")
        for each in traced
    ]
    calls = [
        (frame, module)
        for frame, each in zip(frames, traced, strict=True)
        if (module := module_of(each)) is not None
    ]
    names = names_along([module for _, module in calls], may_search=False)
    # One graph serves all modules of a class, so a name is kept relative to the compiled module.
    root = names[0] if calls and calls[0][0] is frames[0] else None
    for (frame, _), name in zip(calls, names, strict=True):
        is_inside = (
            name is not None and root is not None and f"{name}.".startswith(root and f"{root}.")
        )
        frame.module = "." + name[len(root) :].lstrip(".") if is_inside else name  # type: ignore[index,arg-type]
    return frames


def _current_line() -> dict[str, Any]:
    """The line being run or being traced, as the ``blame`` of a report."""
    frames: list[Frame] = []
    if "torch._dynamo" in sys.modules:
        try:
            frames = _traced_stack()
        except (AttributeError, ImportError, TypeError) as error:
            warnings.warn(
                f"torchblame cannot read this Dynamo, so compiled checks have no line: {error}",
                RuntimeWarning,
                stacklevel=1,
            )
            return C.blame_of([])
    return C.blame_of(frames or describe(C.current_frames(), may_search=False))


@dynamo.at_trace_time
def traced_site() -> str:
    blame = _current_line()
    return json.dumps({"blame": {key: value for key, value in blame.items() if value is not None}})


@functools.lru_cache(maxsize=4096)
def native_site(site: str) -> C.TracedLine:
    return C.TracedLine(json.loads(site))


def live_site() -> dict[str, Any]:
    """The line being run. It names no module, as that would search the heap."""
    frames = [(code, offset, None) for code, offset, _ in C.current_frames()]
    return {"blame": C.blame_of(describe(frames))}
