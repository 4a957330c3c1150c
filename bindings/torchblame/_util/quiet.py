"""Hides the warnings of our own work, and nothing of the program's."""

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _OnThisThread:
    """A filter takes this for its pattern of messages."""

    pattern = ""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def match(self, _message: str) -> bool:
        return threading.get_ident() == self._thread


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """`catch_warnings` would hide other threads' too, and forget which have been shown already."""
    filters: Any = warnings.filters
    own = ("ignore", _OnThisThread(), Warning, None, 0)
    try:
        filters.insert(0, own)
        yield
    finally:
        with contextlib.suppress(ValueError):  # The program may have reset its filters.
            filters.remove(own)
