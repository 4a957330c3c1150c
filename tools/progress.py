"""pip and uv hide the output of a build, so its progress is written to the terminal itself."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterator

_STEP = re.compile(rb"\[ *(\d+/\d+|\d+%)\] (?:Building|Linking) ")


def say(text: str) -> None:
    with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
        terminal.write(f"\r\x1b[Ktorchblame: {text}\n")


def _relay(source: int, target: int) -> None:
    start = time.monotonic()
    with open(source, "rb") as lines, open(target, "wb", buffering=0, closefd=False) as output:
        for line in lines:
            output.write(line)
            if step := _STEP.match(line):
                say(f"{step[1].decode()} built, after {time.monotonic() - start:.0f} s")


@contextlib.contextmanager
def shown() -> Iterator[None]:
    """Says how far the build has got, each time that it prints a step to stdout."""
    sys.stdout.flush()
    original, (reader, writer) = os.dup(1), os.pipe()
    os.dup2(writer, 1)
    os.close(writer)
    relay = threading.Thread(target=_relay, args=(reader, original), daemon=True)
    relay.start()
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        relay.join(5)  # A compiler cache's server may keep the pipe open.
