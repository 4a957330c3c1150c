"""The Python that the extension calls, by these names."""

import logging
import os
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchblame._extension import C
from torchblame._introspect import batch, frames, heap, optimizers, samples
from torchblame._introspect.current_step import current_batch, current_models
from torchblame._introspect.modules import name_storage, state_of
from torchblame._reports.attach import store_report
from torchblame._reports.errors import AnomalyError, AnomalyWarning, CheckError  # noqa: F401
from torchblame._reports.outlet import outlet
from torchblame._reports.report import Report, render
from torchblame._runtime.annotate import annotate
from torchblame._runtime.compiled import (  # noqa: F401
    annotate_compiled,
    is_same_fault,
    may_recur,
    run_graph,
    watch_backward,
)
from torchblame._runtime.hints import restore_hint
from torchblame._runtime.own_errors import is_interruption, without_failing  # noqa: F401
from torchblame._runtime.suspicions import (  # noqa: F401
    constructions_of,
    hidden_among,
    may_be_stepped,
    may_mend_weights,
    may_reach,
    optimised_storages,
    own_findings,
    replacements,
    replicas,
    tests_value,
    wrappers_of,
)
from torchblame._util.uncompiled import uncompiled

_Alarm = TypeVar("_Alarm", bound=Exception)


@uncompiled
def describe(raw: Sequence[frames.RawFrame]) -> list[frames.Frame]:
    return frames.describe(raw)


@uncompiled
def mirror_stack(metadata: dict[str, object]) -> None:
    from torch.fx import traceback

    # While the compiler traces, this is the stack of the user's line and not the live one.
    stack = traceback.format_stack()
    metadata["traceback_"] = stack if traceback.has_preserved_node_meta() else stack[:-1]


@uncompiled
def state() -> tuple[list[object], ...]:
    """Parameters, buffers and optimizer state."""
    models = current_models()
    parameters, buffers = state_of([*C.known_modules(), *models])
    parameters += optimizers.parameters()
    return parameters, buffers, [value for _, _, value in optimizers.state()]


@uncompiled
def search_for_state() -> tuple[list[object], ...]:
    heap.search()
    return *state_of(heap.found_so_far()), []


@uncompiled
def name_of(storage: int, may_search: bool) -> dict[str, object] | None:
    for parameter, key, value in optimizers.state():
        if C.storage_id(value) == storage:
            owner = name_storage(C.storage_id(parameter)) if isinstance(parameter, Tensor) else None
            path = owner["path"] if owner else ""
            return {"role": "optimizer_state", "path": path, "key": str(key)}
    entries = batch.tensors_in(current_batch())
    entry = next((path for path, tensor in entries if C.storage_id(tensor) == storage), None)
    if name := name_storage(storage, may_search and entry is None):
        return name
    return None if entry is None else {"role": "batch_entry", "path": entry}


@uncompiled
def batch_summary() -> str | None:
    given = current_batch()
    return None if given is None else batch.summarise(given)


@uncompiled
def values_of(container: object) -> list[object]:
    return batch.values_of(container)


@uncompiled
def index_text(index: object) -> str:
    return samples.index_text(index)


@uncompiled
def inner_tensors(tensor: Tensor) -> list[object]:
    functorch = torch._C._functorch
    if functorch.is_functorch_wrapped_tensor(tensor):
        return [functorch.get_unwrapped(tensor)]
    # Its collective may still be writing, until an op reads it.
    if type(tensor).__name__ == "AsyncCollectiveTensor" and not getattr(tensor, "completed", True):
        return []
    flatten = getattr(tensor, "__tensor_flatten__", None)
    return [getattr(tensor, name) for name in flatten()[0]] if flatten else []


@uncompiled
def has_optimizer() -> bool:
    return optimizers.any_exists()


@uncompiled
def is_capturing(device_type: str) -> bool:
    # Only some kinds of device have a module in torch, and only some of those have graphs.
    ask = getattr(vars(torch).get(device_type), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


@uncompiled
def rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return int(os.environ["RANK"]) if {"RANK", "WORLD_SIZE"} <= os.environ.keys() else None


def _with_report(kind: type[_Alarm], data: dict[str, Any]) -> _Alarm:
    alarm = kind(render(data))
    store_report(alarm, data)
    return alarm


@uncompiled
def make_error(kind: type[Exception], data: dict[str, Any]) -> Exception:
    error = _with_report(kind, data)
    without_failing(outlet().note_raised, error, data, C.is_under_run_policy())
    return error


@uncompiled
def announce(data: dict[str, Any]) -> None:
    outlet().announce(_with_report(AnomalyWarning, data), data)


@uncompiled
def warn(data: dict[str, Any]) -> None:
    outlet().warn(_with_report(AnomalyWarning, data), data, C.is_under_run_policy())


@uncompiled
def call_handler(handler: Callable[[Report], object], data: dict[str, Any]) -> None:
    handler(Report.from_dict(data))


@uncompiled
def logs(is_warning: bool) -> bool:
    return outlet().logs(logging.WARNING if is_warning else logging.INFO)


@uncompiled
def log(is_warning: bool, data: dict[str, Any]) -> None:
    outlet().log(logging.WARNING if is_warning else logging.INFO, data)


@uncompiled
def silences(code: str, file: str) -> bool:
    return outlet().silences(code, file)


@uncompiled
def annotate_backward(error: BaseException, traceback: TracebackType | None, call: object) -> None:
    restore_hint(error)
    annotate(error.with_traceback(traceback), backward_call=call)
