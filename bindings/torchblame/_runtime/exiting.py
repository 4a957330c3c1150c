"""What happens as the interpreter exits."""

import sys
from collections.abc import Callable

from torchblame._extension import C


def _print(error: Exception) -> None:
    print(f"torchblame.{type(error).__name__}: {error}", file=sys.stderr)


_show: Callable[[Exception], object] = _print


def show_failures_with(show: Callable[[Exception], object]) -> None:
    global _show
    _show = show


def finish() -> None:
    """Shows each failure that is still pending, and lets it fail the process."""
    may_wait = C.wait_briefly()
    while True:
        try:
            C.deliver_queued(may_wait)
            if may_wait:
                C.settle_all()
            break
        except Exception as error:
            C.fail_at_exit()
            _show(error)
    C.ScopeEntry(None, None, []).open()  # Daemon threads may go on.
    C.shut_down()
