"""The Python that the extension calls."""

import logging
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from torchblame import _C
from torchblame._introspect import frames as _frames
from torchblame._introspect.batch import summarise, tensors_in
from torchblame._introspect.current_step import current_batch, steps
from torchblame._introspect.modules import name_storage, state_of
from torchblame._introspect.native_frames import keep_if_requested
from torchblame._reports.attach import logger, note_text, store_report
from torchblame._reports.errors import AnomalyError, AnomalyWarning, CheckError  # noqa: F401
from torchblame._reports.report import Report, render
from torchblame._runtime.annotate import annotate
from torchblame._util.uncompiled import uncompiled

optimizers: weakref.WeakValueDictionary[int, torch.optim.Optimizer] = weakref.WeakValueDictionary()
on_failure_at_exit: list[Callable[[BaseException], object]] = []

keep_if_requested()


@uncompiled
def describe(raw: Sequence[_frames.RawFrame]) -> list[_frames.Frame]:
    return _frames.describe(raw)


@uncompiled
def mirror_stack(metadata: dict[str, object]) -> None:
    from torch.fx import traceback

    # While the compiler traces, this is the stack of the user's line and not the live one.
    stack = traceback.format_stack()
    metadata["traceback_"] = stack if traceback.has_preserved_node_meta() else stack[:-1]


def _optimizer_state() -> Iterator[tuple[object, str, Tensor]]:
    for optimizer in list(optimizers.values()):
        for parameter, entries in list(optimizer.state.items()):
            for key, value in list(entries.items()) if isinstance(entries, dict) else ():
                if isinstance(value, Tensor):
                    yield parameter, key, value


@uncompiled
def state() -> tuple[list[object], ...]:
    """Parameters, buffers and optimizer state."""
    models = [each.model for each in steps.open if each.model is not None]
    parameters, buffers = state_of([*_C.known_modules(), *models])
    for optimizer in list(optimizers.values()):
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters, buffers, [value for _, _, value in _optimizer_state()]


@uncompiled
def name_of(storage: int) -> dict[str, str] | None:
    if name := name_storage(storage):
        return {"role": name[0], "path": name[1]}
    for parameter, key, value in _optimizer_state():
        if _C.storage_id(value) == storage:
            owner = (
                name_storage(_C.storage_id(parameter)) if isinstance(parameter, Tensor) else None
            )
            return {"role": "optimizer_state", "path": owner[1] if owner else "", "key": str(key)}
    for path, tensor in tensors_in(current_batch()):
        if _C.storage_id(tensor) == storage:
            return {"role": "batch_entry", "path": path}
    return None


@uncompiled
def batch_summary() -> str | None:
    batch = current_batch()
    return None if batch is None else summarise(batch)


@uncompiled
def inner_tensors(tensor: Tensor) -> list[object]:
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor):
        return [functorch.get_unwrapped(tensor)]
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []


@uncompiled
def saved_tensors(node: object) -> list[object]:
    saved = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    flat = (each for one in saved for each in (one if isinstance(one, tuple) else (one,)))
    return [each.data for each in flat if each is not None]


@uncompiled
def rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


@uncompiled
def make_error(kind: type[Exception], data: dict[str, Any]) -> Exception:
    error = kind(render(data))
    store_report(error, data)
    return error


@uncompiled
def warn(data: dict[str, Any]) -> None:
    warning = AnomalyWarning(render(data))
    store_report(warning, data)
    blame = data["blame"]
    warnings.warn_explicit(warning, None, blame["file"] or "torchblame", blame["line"] or 0)


@uncompiled
def call_handler(handler: Callable[[Report], object], data: dict[str, Any]) -> None:
    handler(Report.from_dict(data))


@uncompiled
def logs(is_warning: bool) -> bool:
    return logger.isEnabledFor(logging.WARNING if is_warning else logging.INFO)


@uncompiled
def log(is_warning: bool, data: dict[str, Any]) -> None:
    logger.log(logging.WARNING if is_warning else logging.INFO, "%s", note_text(data))


@uncompiled
def annotate_backward(error: BaseException, traceback: TracebackType | None, call: object) -> None:
    annotate(error.with_traceback(traceback), backward_call=call)


@uncompiled
def is_interruption(error: BaseException, traceback: TracebackType | None) -> bool:
    """Whether an exception that came out of this module is a signal handler's, and not ours."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {
        getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()
    }
    unwound = (frame.f_code for frame, _ in _frames.walk_traceback(traceback))
    return not isinstance(error, Exception) or not handlers.isdisjoint(unwound)


def at_exit() -> None:
    """A failure that is still pending is shown, and fails the process."""
    may_wait = _C.wait_briefly()
    while True:
        try:
            _C.deliver_queued(may_wait)
            break
        except Exception as error:
            print(f"torchblame.{type(error).__name__}: {error}", file=sys.stderr)
            _C.fail_at_exit()
            for callback in on_failure_at_exit:
                callback(error)
    _C.open_scope(_C.next_tick(), None)  # Daemon threads may go on.
    _C.shut_down()
