"""`detect_anomaly`, `set_detect_anomaly` and `ignore`."""

import contextlib
from dataclasses import dataclass
from typing import Self

from torchblame._extension import C
from torchblame._patches.scope import scope_guard
from torchblame._runtime.annotate import annotate
from torchblame._util.decorate import Decorator
from torchblame._util.options import Options, built_from
from torchblame._util.uncompiled import uncompiled

# The latest call of `set_detect_anomaly` as a function has opened this. A guard is listed before
# it opens and until it has closed, so the next call closes whatever Ctrl-C has left open.
_standing: list[C.ScopeGuard] = []


@uncompiled
def _leave(guard: C.ScopeGuard, error: BaseException | None) -> None:
    if error is None:
        C.settle(guard.policy)
        return
    if guard.policy is not None:
        annotate(error, guard.tick)
    # The extension counts its own errors. One of the program's handler must not replace this one.
    with contextlib.suppress(Exception):
        C.log_queued(guard.policy)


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
        max_skips: How many bad steps in a row the loop may drop by itself. With ``"auto"``, an
            alarm about a loss or a gradient is held, and raised only if the program does not deal
            with it.
        scan: ``"every_op"`` reads each result as it is made. ``"at_backward"`` reads losses,
            gradients and weights, and other results only in a bad step. ``"auto"`` is the first on
            the CPU and the second on a GPU.
        on_finding: What to do about a fault that raises nothing, such as a weight that does not
            learn: ``"log"`` it once, ``"raise"`` an `AnomalyError`, look for none (``"off"``), or
            call a callable with its `Report`.
        ignore: The codes of findings that are not wanted, such as ``["broadcast"]``.
    """

    __module__ = "torchblame"
    _is_per_thread = False

    @built_from(Options)
    def __init__(self, options: Options) -> None:
        self._options, self._policy = options, C.Policy(options)

    def __reduce__(self) -> tuple[type[Self], tuple[object, ...]]:
        return type(self), tuple(vars(self._options).values())

    @uncompiled
    def _plan(self) -> "tuple[C.Guard, detect_anomaly]":
        return scope_guard(self._options, self._policy), self

    __enter__ = C.enter_method(_plan)
    __exit__ = C.exit_method(_leave)


class set_detect_anomaly:
    """Switches watching on or off: from now on as a function, for its block as a context manager.

    The options are those of `detect_anomaly`.
    """

    __module__ = "torchblame"

    @uncompiled
    @built_from(_ModeAndOptions)
    def __init__(self, chosen: _ModeAndOptions) -> None:
        if not isinstance(chosen.mode, bool):
            raise TypeError(f"mode must be a bool, got {type(chosen.mode).__name__}")
        if not chosen.mode:
            for guard in _standing:
                C.settle(guard.policy)
            C.deliver_queued(True)
        options = Options.taken_from(chosen)
        self._guard = scope_guard(options, C.Policy(options) if chosen.mode else None)
        self._replaced = _standing[:]
        _standing.append(self._guard)
        self._guard.open()
        for guard in self._replaced:
            guard.close()
        _standing[:] = [self._guard]

    @uncompiled
    def _plan(self) -> "tuple[C.Guard, set_detect_anomaly]":
        # It is a block after all, so what stood before stands again, beneath it.
        if _standing == [self._guard]:
            _standing.extend(self._replaced)
            for guard in self._replaced:
                guard.open()
            del _standing[0]
        return self._guard, self

    __enter__ = C.enter_method(_plan)
    __exit__ = C.exit_method(_leave)


class ignore(Decorator):
    """No alarm comes from this thread's or task's work inside. A context manager or a decorator."""

    __module__ = "torchblame"

    @uncompiled
    def _plan(self) -> tuple[C.Guard, None]:
        return C.ignore_guard(), None

    __enter__ = C.enter_method(_plan)
    __exit__ = C.exit_method(None)
