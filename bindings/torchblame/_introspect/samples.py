"""Dataset indices as text."""

import itertools
import operator
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch.utils.data._utils import fetch

from torchblame._introspect.batch import summarise

_MAX_INDICES = 65536
_FETCH = fetch._MapDatasetFetcher.fetch.__code__


def index_text(index: Any) -> str:
    try:
        return str(operator.index(index))
    except TypeError:
        return summarise(index)


def _index_texts(index: object) -> list[str]:
    indices = index if isinstance(index, list | tuple) else [index]
    return [index_text(each) for each in itertools.islice(indices, _MAX_INDICES)]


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
                return [index_text(index)]
    return _index_texts(finished[fetches[0]].f_locals.get("possibly_batched_index"))
