"""Builds the report of someone else's exception."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from types import FrameType, TracebackType
from typing import Any

from torch import Tensor

from torchblame._extension import C
from torchblame._introspect.batch import summarise
from torchblame._introspect.callee import TORCH
from torchblame._introspect.empty_loaders import empty_loader
from torchblame._introspect.expression import Expression
from torchblame._introspect.frames import (
    MODULE_CALL,
    OURS,
    Frame,
    Owner,
    RawFrame,
    Role,
    describe,
    raw_frame,
    walk_traceback,
)
from torchblame._introspect.layer_call import LayerCall, layer_call, rejected_tensors
from torchblame._introspect.loading import lines_behind_keys, unfit_weight, wrapped_keys
from torchblame._introspect.modules import own_tensors
from torchblame._introspect.native_frames import splice_native_frames
from torchblame._introspect.optimizer_faults import bad_setting, unfit_state
from torchblame._introspect.samples import failing_samples
from torchblame._reports.attach import attach, stored_report
from torchblame._runtime import own_errors
from torchblame._runtime.out_of_memory import report_shortage, type_name_of

_MAX_FRAMES = 128
_MAX_INPUTS = 8
_MAX_PARAMETERS = 6
_MAX_MESSAGE = 200

_Unwound = Sequence[tuple[FrameType, int]]  # Each frame comes with its offset.


def _callers_of(frame: FrameType | None) -> list[RawFrame]:
    callers: list[RawFrame] = []
    while frame is not None and (frame := frame.f_back) and len(callers) < _MAX_FRAMES:
        callers.append(raw_frame(frame, frame.f_lasti))
    return callers[::-1]


def _module_calls(raw: Sequence[RawFrame], frames: Sequence[Frame]) -> Iterator[dict[str, Any]]:
    """Each module being called, with the line at which its own code stands."""
    for position, (_, _, module) in enumerate(raw):
        if module is None:
            continue
        own = itertools.takewhile(lambda f: f.role != Role.MODULE_CALL, frames[position + 1 :])
        inside = [f for f in own if f.file != TORCH + "nn/modules/module.py"]
        # A decorator of `forward` tells nothing.
        forward = (f for f in inside if f.function.endswith(".forward"))
        at = next(forward, inside[0] if inside else frames[position])
        name = frames[position].module
        yield {"name": name, "class": type(module).__name__, "file": at.file, "line": at.line}


def _failed_call(finished: Sequence[FrameType]) -> dict[str, Any] | None:
    call = next((frame for frame in reversed(finished) if frame.f_code is MODULE_CALL), None)
    if call is None:
        return None
    module, args, kwargs = (call.f_locals[name] for name in ("self", "args", "kwargs"))
    inputs = [summarise(value) for value in args[:_MAX_INPUTS]]
    named = itertools.islice(kwargs.items(), _MAX_INPUTS)
    parameters = own_tensors(module, "_parameters")[:_MAX_PARAMETERS]
    return {
        "module_class": type(module).__name__,
        "inputs": [*inputs, *(f"{name}={summarise(value)}" for name, value in named)],
        "parameters": [f"{name} {C.tensor_text(tensor)}" for name, tensor in parameters],
    }


def _frame_facts(
    raw: Sequence[RawFrame], frames: Sequence[Frame], unwound: _Unwound, message: str
) -> dict[str, object]:
    """The fields of `FrameFacts` in anomaly/explain/raised.h."""
    finished = [frame for frame, _ in unwound]
    loader = empty_loader(unwound, message)
    sites = list(lines_behind_keys(finished))
    if loader and loader.built_at:
        sites.append(("loader", loader.built_at))
    return {
        "modules": list(_module_calls(raw, frames)),
        "failed_call": _failed_call(finished),
        "bad_setting": bad_setting(finished),
        "wrapped_keys": wrapped_keys(finished),
        "samples": failing_samples(finished),
        "empty_loader": loader and loader.facts,
        "related": [{**site.place(), "relation": relation} for relation, site in sites],
        "message": message.strip().partition("\n")[0][:_MAX_MESSAGE],
    }


def message_of(error: BaseException) -> str:
    first = error.args[0] if error.args else None
    return first[:100_000] if type(first) is str else ""  # `str(error)` could run any code.


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or C.tells_of_shortage(
        type_name_of(error), message_of(error)
    )


def _read_call(
    unwound: _Unwound, frames: Sequence[Frame], error: BaseException
) -> tuple[LayerCall | None, dict[str, Tensor]]:
    """The call that has failed as far as frames show it, and the tensors that its line names."""
    if not unwound:
        return None, {}
    message = message_of(error)
    finished = [frame for frame, _ in unwound]
    call = (
        unfit_state(finished, message)
        or unfit_weight(finished, message)
        or layer_call(finished[-1], message)
    )
    pairs = zip(reversed(unwound), reversed(frames), strict=False)
    stop, line = next((pair for pair in pairs if pair[1].owner != Owner.FRAMEWORK), (None, None))
    if stop is None or line is None or line.callee is None:
        return call, {}
    expression = Expression(*stop)
    named = expression.named_tensors()
    # torch refuses some calls before any op runs.
    if line is frames[-1] and type(error) in (RuntimeError, TypeError, IndexError, ValueError):
        operands = named if "nference tensor" in message else expression.operands()
        call = LayerCall(line.callee, operands) if operands else None
    return call, named


def report_of_error(
    error: BaseException,
    traceback: TracebackType | None,
    backward_call: object = None,
    callback_site: dict[str, Any] | None = None,
    *,
    callers: list[RawFrame] | None = None,
    type_name: str | None = None,
) -> dict[str, Any]:
    """Hands the extension all that Python's frames tell of an exception, and gets its report."""
    unwound = list(walk_traceback(traceback))
    if callers is not None:
        outer = callers
    elif backward_call is None:
        outer = _callers_of(unwound[0][0] if unwound else None)
    else:  # The engine may have run the failing node on another thread.
        outer = [each for each in C.current_frames() if not each[0].co_filename.startswith(OURS)]
    raw = [*outer, *(raw_frame(*each) for each in unwound[-_MAX_FRAMES:])][-_MAX_FRAMES:]
    finished = [frame for frame, _ in unwound]
    message = message_of(error)
    if is_shortage(error):
        return report_shortage(error, message, finished, raw, backward_call is not None)
    frames = describe(raw)
    data = C.report_error(
        type_name or type(error).__name__,
        message,
        frames,
        rejected_tensors(finished, message) if finished else [],
        *_read_call(unwound, frames, error),
        own_errors.without_failing(_frame_facts, raw, frames, unwound, message),
        backward_call,
        callback_site,
    )
    if traceback is not None:
        splice_native_frames(traceback, frames)
    return data


def _report(
    error: Exception, since: int, backward_call: object, is_attached: bool
) -> dict[str, Any] | None:
    is_lent, data = False, None
    try:
        if is_lent := is_shortage(error):  # Even the next line may need memory.
            C.lend_reserve()
        if stored_report(error, since) is None:
            data = report_of_error(error, error.__traceback__, backward_call)
            if is_attached:
                attach(error, data)
    except Exception as own:  # Ours must never replace the program's own.
        with contextlib.suppress(MemoryError):
            own_errors.count("the report of an exception", own)
    finally:
        if is_lent:
            C.restore_reserve()
    return data


def annotate(error: BaseException | None, since: int = 0, backward_call: object = None) -> None:
    """Adds the one note, unless an inner scope that opened after ``since`` has. Never raises."""
    if isinstance(error, Exception):
        _report(error, since, backward_call, is_attached=True)


def detached_report(error: Exception) -> dict[str, Any] | None:
    """Makes the report of an exception that has none, and leaves the exception as it is."""
    return _report(error, 0, None, is_attached=False)
