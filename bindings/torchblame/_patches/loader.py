"""Follows samples through a DataLoader."""

import sys
from collections.abc import Callable
from typing import Any

from torch.utils.data._utils.fetch import _MapDatasetFetcher

from torchblame._extension import C
from torchblame._introspect.batch import tensors_in
from torchblame._introspect.samples import index_texts
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.uncompiled import transparent


def _adopt(batch: object, indices: list[str], flaws: list[Any]) -> object:
    if C.is_scanning_ops():
        C.adopt_batch([tensor for _, tensor in tensors_in(batch)], indices, flaws)
    return batch


class _Parcel:
    """Carries a batch out of a worker. Unpickling it gives the batch itself."""

    def __init__(self, *contents: object) -> None:
        self.contents = contents

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _adopt, self.contents


def _hand_on_batch(fetcher: object, index: object, batch: object, leaves_process: bool) -> object:
    """Takes note of a batch that was just fetched, and returns what to hand on."""
    if not C.is_scanning_ops():
        return batch
    indices = index_texts(index) if isinstance(fetcher, _MapDatasetFetcher) else []
    flaws = C.examine_batch([tensor for _, tensor in tensors_in(batch)], indices, leaves_process)
    return (_Parcel if leaves_process else _adopt)(batch, indices, flaws)


@wrapping
def _fetch(original: Function) -> Function:
    @transparent
    def fetch(self: object, possibly_batched_index: object) -> object:
        leaves_process = sys._getframe(1).f_code.co_name == "_worker_loop"
        batch = original(self, possibly_batched_index)
        return _hand_on_batch(self, possibly_batched_index, batch, leaves_process)

    return fetch


_FETCH = "torch.utils.data._utils.fetch"
PATCHES = [
    Patch(f"{_FETCH}._MapDatasetFetcher.fetch", _fetch, "dataset indices"),
    Patch(f"{_FETCH}._IterableDatasetFetcher.fetch", _fetch, "births in loaders"),
]
