"""Follows samples through a DataLoader."""

import itertools
import operator
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch.utils.data._utils import fetch

from torchblame import _C
from torchblame._introspect.batch import summarise, tensors_in

_MAX_INDICES = 65536
_FETCH = fetch._MapDatasetFetcher.fetch.__code__


def _index_text(index: Any) -> str:
    try:
        return str(operator.index(index))
    except TypeError:
        return summarise(index)


def _index_texts(index: object) -> list[str]:
    indices = index if isinstance(index, list | tuple) else [index]
    return [_index_text(each) for each in itertools.islice(indices, _MAX_INDICES)]


def _adopt(batch: object, indices: list[str], flaws: list[Any]) -> object:
    if _C.is_scanning_ops():
        _C.adopt_batch([tensor for _, tensor in tensors_in(batch)], indices, flaws)
    return batch


def _arrive(batch: object, indices: list[str], flaws: list[Any]) -> object:
    import torchblame._runtime.install  # noqa: F401  The trainer may not have been watching.

    return _adopt(batch, indices, flaws)


class _Parcel:
    """Carries a batch out of a worker. Unpickling it gives the batch itself."""

    def __init__(self, *contents: object) -> None:
        self.contents = contents

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _arrive, self.contents


def hand_on_batch(fetcher: object, index: object, batch: object, leaves_process: bool) -> object:
    """Takes note of a batch that was just fetched, and returns what to hand on."""
    if not _C.is_scanning_ops():
        return batch
    indices = _index_texts(index) if isinstance(fetcher, fetch._MapDatasetFetcher) else []
    flaws = _C.examine_batch([tensor for _, tensor in tensors_in(batch)], indices, leaves_process)
    return (_Parcel if leaves_process else _adopt)(batch, indices, flaws)


def failing_samples(finished: Sequence[FrameType]) -> list[str]:
    """The index that a loader was fetching when an error left these frames, else its batch's."""
    fetches = [position for position, frame in enumerate(finished) if frame.f_code is _FETCH]
    if not fetches:
        return []
    for frame in finished[fetches[0] :]:
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount == 2:
            index = frame.f_locals.get(code.co_varnames[1])
            if hasattr(type(index), "__index__") or isinstance(index, str):
                return [_index_text(index)]
    return _index_texts(finished[fetches[0]].f_locals.get("possibly_batched_index"))
