"""What happens as the process ends."""

import sys
from collections.abc import Callable

from torchblame._extension import C


def _print(error: Exception) -> None:
    print(f"torchblame.{type(error).__name__}: {error}", file=sys.stderr)


_show: Callable[[Exception], object] = _print


def show_failures_with(show: Callable[[Exception], object]) -> None:
    global _show
    _show = show


def show_pending_failures() -> bool:
    """Shows the harm that is still queued or held, and returns whether there was any."""
    may_wait, has_failed = C.wait_briefly(), False
    while True:
        try:
            C.deliver_queued(may_wait)
            if may_wait:
                C.settle_all()
            return has_failed
        except Exception as error:
            has_failed = True
            _show(error)


def finish() -> None:
    if show_pending_failures():
        C.fail_at_exit()
    C.ScopeGuard(None, None, []).open()  # Daemon threads may go on.
    C.shut_down()
