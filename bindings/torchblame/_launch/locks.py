"""Files that several processes write."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

# A report must wait neither for another program's lock, nor for a file system that has none.
_SECONDS_OF_PATIENCE = 3


def _lock(descriptor: int) -> None:
    deadline = time.monotonic() + _SECONDS_OF_PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.01)


@contextlib.contextmanager
def locked(path: Path, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    """Opens a file or a folder, and locks it if that can be done."""
    descriptor = os.open(path, flags, 0o666)
    try:
        with contextlib.suppress(OSError):
            _lock(descriptor)
        yield descriptor
    finally:
        with contextlib.suppress(OSError):  # A child that was forked meanwhile would keep the lock.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
