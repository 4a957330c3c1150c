"""On request, continues the traceback of a C++ error into the machine code that raised it."""

import os
import sys
from collections.abc import Sequence
from types import TracebackType

from torchblame._extension import C
from torchblame._introspect.frames import Frame

_TEMPLATE = compile("frame = current_frame()", "<native>", "exec")


def keep_if_requested() -> None:
    if os.environ.get("TORCHBLAME_NATIVE_FRAMES") == "1":
        C.keep_native_frames()


def splice_native_frames(traceback: TracebackType, frames: Sequence[Frame]) -> None:
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    for file, line, function in C.native_frames(frames):
        code = _TEMPLATE.replace(co_filename=file, co_name=function, co_qualname=function)
        names = {"current_frame": sys._getframe}
        exec(code, names)  # Only running code yields a frame object.
        # With no instruction, the traceback takes its line from the entry itself.
        traceback.tb_next = TracebackType(None, names.pop("frame"), -1, line)  # type: ignore[arg-type]
        traceback = traceback.tb_next
