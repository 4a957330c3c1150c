"""Notices when the program itself prints one of our reports, so that we need not."""

import contextlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any


def identity_of(stream: Any) -> tuple[int, int] | None:
    """It is the same for all streams that lead to one file, pipe or terminal."""
    try:
        status = os.fstat(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def visible_stderr() -> Any:
    """A program that silences a library by redirecting stderr does not mean us."""
    null = os.stat(os.devnull)
    is_null = identity_of(sys.stderr) == (null.st_dev, null.st_ino)
    return sys.__stderr__ if is_null or isinstance(sys.stderr, io.StringIO | None) else sys.stderr


class _Write:
    """Stands in front of a stream's own method, as handlers of logging hold the stream itself."""

    def __init__(self, stream: Any, hear: Callable[[str], object]) -> None:
        self._stream, self._hear, self._write = stream, hear, stream.write
        self._is_replaced = "write" in vars(stream)
        stream.write = self

    def __call__(self, text: Any) -> Any:
        count = self._write(text)
        if isinstance(text, str):
            self._hear(text)
        return count

    def remove(self) -> None:
        if vars(self._stream).get("write") is not self:
            return  # The program has since put its own in front, which calls this one.
        if self._is_replaced:
            self._stream.write = self._write
        else:
            del self._stream.write


def overhear(hear: Callable[[str], object]) -> Callable[[], None]:
    """Passes on what is written to the place where stderr leads, until the result is called."""
    stderr = visible_stderr()
    place, writes = identity_of(stderr), []
    streams = (sys.stderr, sys.__stderr__, sys.stdout, sys.__stdout__)
    for stream in {id(each): each for each in streams}.values():
        if stream is stderr or (place and identity_of(stream) == place):
            with contextlib.suppress(AttributeError, TypeError):  # It may have no attributes.
                writes.append(_Write(stream, hear))

    def stop() -> None:
        while writes:
            writes.pop().remove()

    return stop
