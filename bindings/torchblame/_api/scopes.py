"""`detect_anomaly`, `set_detect_anomaly` and `ignore`."""

import contextlib
import threading
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from torchblame._extension import C
from torchblame._patches.scope import Scope
from torchblame._runtime.annotate import annotate
from torchblame._util.decorate import Decorator
from torchblame._util.options import Options, built_from
from torchblame._util.uncompiled import uncompiled


def _leave(scope: Scope, error: BaseException | None) -> None:
    try:
        if error is None:
            C.deliver_queued(True)
        else:
            if scope.policy is not None:
                annotate(error, scope.id)
            with contextlib.suppress(Exception):  # An exception in flight is never replaced.
                C.log_queued()
    finally:
        scope.close()


@dataclass(frozen=True)
class _Mode:
    mode: bool


@dataclass(frozen=True)
class _ModeAndOptions(Options, _Mode):
    """A dataclass takes the fields of its last base first."""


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

    @built_from(Options)
    def __init__(self, options: Options) -> None:
        self._options, self._policy = options, C.Policy(options)
        self._open: list[tuple[int, Scope]] = []

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), tuple(vars(self._options).values())

    @uncompiled
    def __enter__(self) -> Self:
        scope = Scope(self._options, self._policy)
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
        _leave(entry[1], error)


class set_detect_anomaly:
    """Switches watching on or off: from now on as a function, for its block as a context manager.

    The options are those of `detect_anomaly`.
    """

    __module__ = "torchblame"

    _standing: list[Scope] = []  # What the latest call as a function has set.  # noqa: RUF012

    @uncompiled
    @built_from(_ModeAndOptions)
    def __init__(self, chosen: _ModeAndOptions) -> None:
        if not isinstance(chosen.mode, bool):
            raise TypeError(f"mode must be a bool, got {type(chosen.mode).__name__}")
        if not chosen.mode:
            C.deliver_queued(True)
        options = Options.taken_from(chosen)
        self._scope = Scope(options, C.Policy(options) if chosen.mode else None)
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
        _leave(self._scope, error)


class ignore(Decorator):
    """No alarm comes from this thread's work inside. A context manager or a decorator."""

    __module__ = "torchblame"

    @uncompiled
    def __enter__(self) -> None:
        C.add_ignoring(1)

    @uncompiled
    def __exit__(self, *_: object) -> None:
        C.add_ignoring(-1)
