"""Tells the process's record when the process becomes a loader's worker or a rank."""

from typing import Any

from torchblame._extension import C
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._runtime.own_errors import without_failing


@wrapping
def _taking_signals_back(original: Function) -> Function:
    def _set_worker_signal_handlers() -> None:
        original()
        C.become_worker()

    return _set_worker_signal_handlers


@wrapping
def _noting_rank(original: Function) -> Function:
    def _update_default_pg(pg: Any) -> None:
        original(pg)
        without_failing(lambda: C.record_rank(None if pg is None else pg.rank()))

    return _update_default_pg


PATCHES = [
    Patch(
        "torch.utils.data._utils.signal_handling",
        "_set_worker_signal_handlers",
        _taking_signals_back,
        "the crashes of workers",
    ),
    Patch(
        "torch.distributed.distributed_c10d",
        "_update_default_pg",
        _noting_rank,
        "the rank of a process that dies",
    ),
]
