"""`detect_anomaly`, `set_detect_anomaly` and `ignore`."""

import contextlib
import operator
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Literal, NamedTuple, Self

from torchblame._patches import install as _patches
from torchblame._reports.report import Report
from torchblame._runtime.annotate import annotate
from torchblame._runtime.install import C
from torchblame._util.decorate import Decorator
from torchblame._util.uncompiled import uncompiled

OnAnomaly = Literal["raise", "warn"] | Callable[[Report], object]


def _make_policy(check_nan: bool, on_anomaly: OnAnomaly, max_skips: int) -> C.Policy:
    if callable(check_nan):
        raise TypeError("detect_anomaly must be called: write @detect_anomaly()")
    if not isinstance(check_nan, bool):
        raise TypeError(f"check_nan must be a bool, got {type(check_nan).__name__}")
    if not callable(on_anomaly) and on_anomaly not in ("raise", "warn"):
        raise ValueError(f'on_anomaly must be "raise", "warn" or a callable, got {on_anomaly!r}')
    if not hasattr(max_skips, "__index__"):
        raise TypeError(f"max_skips must be an int, got {type(max_skips).__name__}")
    if max_skips < 0:
        raise ValueError(f"max_skips must not be negative, got {max_skips}")
    handler = on_anomaly if callable(on_anomaly) else None
    return C.Policy(check_nan, on_anomaly == "warn", handler, min(operator.index(max_skips), 2**30))


class _Scope(NamedTuple):
    """The newest scope has the highest id. One without a policy switches watching off."""

    id: int
    policy: C.Policy | None

    def open(self) -> None:
        if self.policy is not None:
            _patches.acquire()
        C.open_scope(self.id, self.policy)

    def close(self) -> None:
        C.close_scope(self.id)
        if self.policy is not None:
            _patches.release()

    def leave(self, error: BaseException | None) -> None:
        try:
            if error is None:
                C.deliver_queued(True)
            else:
                if self.policy is not None:
                    annotate(error, self.id)
                with contextlib.suppress(Exception):  # An exception in flight is never replaced.
                    C.log_queued()
        finally:
            self.close()


class detect_anomaly(Decorator):
    """Watches every thread, as a context manager or a decorator.

    Args:
        check_nan: If false, nodes keep their forward traces and no op is watched.
        on_anomaly: ``"raise"`` an `AnomalyError`, ``"warn"`` once for each line, or a callable
            that gets every `Report` and runs unwatched.
        max_skips: How many bad steps in a row the loop may drop by itself.
    """

    __module__ = "torchblame"
    _is_per_thread = False

    def __init__(
        self, check_nan: bool = True, on_anomaly: OnAnomaly = "raise", max_skips: int = 0
    ) -> None:
        self._policy = _make_policy(check_nan, on_anomaly, max_skips)
        self._options = check_nan, on_anomaly, max_skips
        self._open: list[tuple[int, _Scope]] = []

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), self._options

    @uncompiled
    def __enter__(self) -> Self:
        scope = _Scope(C.next_tick(), self._policy)
        scope.open()
        self._open.append((threading.get_ident(), scope))
        return self

    @uncompiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        own = [entry for entry in self._open[:] if entry[0] == threading.get_ident()]
        entry = (own or self._open)[-1]
        self._open.remove(entry)
        entry[1].leave(error)


class set_detect_anomaly:
    """Switches watching on or off: from now on as a function, for its block as a context manager.

    The options are those of `detect_anomaly`.
    """

    __module__ = "torchblame"

    _standing: list[_Scope] = []  # What the latest call as a function has set.  # noqa: RUF012

    @uncompiled
    def __init__(
        self,
        mode: bool,
        check_nan: bool = True,
        on_anomaly: OnAnomaly = "raise",
        max_skips: int = 0,
    ) -> None:
        if not isinstance(mode, bool):
            raise TypeError(f"mode must be a bool, got {type(mode).__name__}")
        policy = _make_policy(check_nan, on_anomaly, max_skips)
        if not mode:
            C.deliver_queued(True)
        self._scope = _Scope(C.next_tick(), policy if mode else None)
        self._scope.open()
        self._replaced = self._standing[:]
        self._standing[:] = [self._scope]
        for scope in self._replaced:
            scope.close()

    @uncompiled
    def __enter__(self) -> Self:
        # It is a block after all, so what stood before stands again, beneath it.
        if self._standing == [self._scope]:
            self._standing[:] = self._replaced
            for scope in self._replaced:
                scope.open()
        else:
            self._scope.open()
        return self

    @uncompiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._scope.leave(error)


class ignore(Decorator):
    """No alarm comes from this thread's work inside. A context manager or a decorator."""

    __module__ = "torchblame"

    @uncompiled
    def __enter__(self) -> None:
        C.add_ignoring(1)

    @uncompiled
    def __exit__(self, *_: object) -> None:
        C.add_ignoring(-1)
