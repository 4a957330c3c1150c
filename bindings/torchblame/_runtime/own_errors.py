"""Keeps errors of ours from the program, and counts them, so that our tests see them."""

import signal
import threading
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from torchblame._extension import C
from torchblame._util.uncompiled import uncompiled

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


@uncompiled
def is_interruption(error: BaseException, unwound: TracebackType | None) -> bool:
    """Whether an exception that came out of our code is a signal handler's, and not ours."""
    if threading.current_thread() is not threading.main_thread():
        return False
    handlers = {
        getattr(signal.getsignal(each), "__code__", None) for each in signal.valid_signals()
    }
    codes = (frame.f_code for frame, _ in traceback.walk_tb(unwound))
    return not isinstance(error, Exception) or not handlers.isdisjoint(codes)


@uncompiled
def count(where: str, error: Exception) -> None:
    if not is_interruption(error, error.__traceback__):
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        C.count_own_error(where, f"{type(error).__name__} at {frame.f_code.co_filename}:{line}")


@uncompiled
def swallow(where: str, error: Exception) -> None:
    if is_interruption(error, error.__traceback__):
        raise error
    count(where, error)


@uncompiled
def without_failing(
    work: Callable[_Parameters, _Result], *args: _Parameters.args, **kwargs: _Parameters.kwargs
) -> _Result | None:
    """Does our part of a hook, which raises no alarm. The result is None if that fails."""
    try:
        return work(*args, **kwargs)
    except Exception as error:
        swallow(work.__name__, error)
        return None
