"""Follows samples through a DataLoader."""

import functools
import pickle
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from torchblame._extension import C
from torchblame._introspect import datasets, empty_loaders
from torchblame._patches.patch import Function, Patch
from torchblame._runtime import repeats
from torchblame._runtime.own_errors import swallow, without_failing
from torchblame._util.uncompiled import transparent, uncompiled

_MAX_KINDS_OF_BATCH = 4
_SOURCE = "_torchblame_source"

# To follow a batch takes milliseconds, so a worker does it once for each kind of batch.
_packed_sources: dict[int, bytes] = {}


@uncompiled
def _packed_source(kind: int, batch: object, source: C.BatchSource) -> bytes | None:
    if kind not in _packed_sources and len(_packed_sources) < _MAX_KINDS_OF_BATCH:
        _packed_sources[kind] = zlib.compress(pickle.dumps(source.with_trails(batch)))
    return _packed_sources.get(kind)


@functools.lru_cache(maxsize=64)
def _unpacked(source: bytes | None) -> C.BatchSource:
    return C.BatchSource(pickle.loads(zlib.decompress(source)) if source else {})


@uncompiled
def _arrive(
    batch: object, examined: Any, source: bytes | None, draws: repeats.Draws | None
) -> object:
    without_failing(lambda: C.adopt_batch(batch, examined, _unpacked(source)))
    if draws and C.is_seeking_findings():
        without_failing(lambda: repeats.compare_draws(draws, _unpacked(source)))
    return batch


class _Parcel:
    """Carries a batch out of a worker. Unpickling it gives the batch itself."""

    def __init__(self, *contents: object) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return _arrive, self._contents


@uncompiled
def _find_source(fetcher: Any) -> C.BatchSource:
    source = vars(fetcher)[_SOURCE] = datasets.source_of(fetcher.dataset)
    return source


@uncompiled
def _watch_draws(fetcher: Any) -> Callable[[], repeats.Draws] | None:
    worker = get_worker_info()
    if worker is None or worker.num_workers < 2:
        return None
    return without_failing(repeats.watch_draws, fetcher.dataset, worker.seed, worker.id)


def _fetch(has_indices: bool, original: Function) -> Function:
    @functools.wraps(original)
    @transparent
    def fetch(self: object, possibly_batched_index: object) -> object:
        index = possibly_batched_index if has_indices else None
        # The workers of an iterable dataset may share a seed on purpose, to split one order.
        draws = _watch_draws(self) if has_indices and _SOURCE not in vars(self) else None
        C.begin_fetch(index)
        try:
            batch = original(self, possibly_batched_index)
        finally:
            C.end_fetch()
        is_stacked = getattr(self, "collate_fn", None) is default_collate
        try:  # `without_failing` would cost a call of Python for each batch.
            source = vars(self).get(_SOURCE) or _find_source(self)
            if get_worker_info() is None or sys._getframe(1).f_code.co_name != "_worker_loop":
                C.note_batch(batch, index, is_stacked, source)
            elif examined := C.examine_batch(batch, index, is_stacked):
                packed = _packed_source(examined[-1], batch, source)
                return _Parcel(batch, examined, packed, draws and draws())
        except Exception as error:
            swallow("a loader", error)
        return batch

    return fetch


def _context(original: property) -> property:
    @uncompiled
    def set_context(self: DataLoader[object], context: object) -> None:
        original.__set__(self, context)
        if not torch.compiler.is_compiling():
            without_failing(empty_loaders.note_built, self)

    return original.setter(set_context)


PATCHES = [
    *(
        Patch(
            "torch.utils.data._utils.fetch",
            f"{fetcher}.fetch",
            functools.partial(_fetch, has_indices),
            "following samples",
        )
        for fetcher, has_indices in (
            ("_MapDatasetFetcher", True),
            ("_IterableDatasetFetcher", False),
        )
    ),
    # The constructor sets this once. Trainers inspect the constructor itself, so it is left alone.
    Patch("torch.utils.data", "DataLoader.multiprocessing_context", _context, "a loader's line"),
]
