"""Follows samples through a DataLoader."""

import functools
import sys
from typing import Any

from torch.utils.data import default_collate, get_worker_info

from torchblame._extension import C
from torchblame._patches.patch import Function, Patch
from torchblame._runtime.own_errors import swallow, without_failing
from torchblame._util.uncompiled import transparent


def _arrive(batch: object, examined: Any) -> object:
    without_failing(C.adopt_batch, batch, examined)
    return batch


class _Parcel:
    """Carries a batch out of a worker. Unpickling it gives the batch itself."""

    def __init__(self, batch: object, examined: object) -> None:
        self._contents = batch, examined

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return _arrive, self._contents


def _fetch(has_indices: bool, original: Function) -> Function:
    @functools.wraps(original)
    @transparent
    def fetch(self: object, possibly_batched_index: object) -> object:
        batch = original(self, possibly_batched_index)
        index = possibly_batched_index if has_indices else None
        is_stacked = getattr(self, "collate_fn", None) is default_collate
        try:  # `without_failing` would cost a call of Python for each batch.
            if get_worker_info() is None or sys._getframe(1).f_code.co_name != "_worker_loop":
                C.note_batch(batch, index, is_stacked)
            elif examined := C.examine_batch(batch, index, is_stacked):
                return _Parcel(batch, examined)
        except Exception as error:
            swallow("a loader", error)
        return batch

    return fetch


PATCHES = [
    Patch(
        "torch.utils.data._utils.fetch",
        f"{fetcher}.fetch",
        functools.partial(_fetch, has_indices),
        "following samples",
    )
    for fetcher, has_indices in (("_MapDatasetFetcher", True), ("_IterableDatasetFetcher", False))
]
