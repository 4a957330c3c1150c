"""What happens as the interpreter exits."""

import sys
from collections.abc import Callable

from torchblame._extension import C

_on_failure: list[Callable[[BaseException], object]] = []


def on_failure(callback: Callable[[BaseException], object]) -> None:
    _on_failure.append(callback)


def finish() -> None:
    """Shows each failure that is still pending, and lets it fail the process."""
    may_wait = C.wait_briefly()
    while True:
        try:
            C.deliver_queued(may_wait)
            if may_wait:
                C.settle_all(False)
            break
        except Exception as error:
            print(f"torchblame.{type(error).__name__}: {error}", file=sys.stderr)
            C.fail_at_exit()
            for callback in _on_failure:
                callback(error)
    C.ScopeEntry(None, None, []).open()  # Daemon threads may go on.
    C.shut_down()
