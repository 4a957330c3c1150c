"""`replay`: full speed until an alarm, then one watched rerun."""

import contextlib
import ctypes
import dataclasses
import functools
import random
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from torchblame._api.scopes import detect_anomaly
from torchblame._extension import C
from torchblame._patches import optimizer, scope
from torchblame._reports.attach import stored_report
from torchblame._reports.errors import AnomalyError
from torchblame._util.uncompiled import transparent, uncompiled

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MERSENNE_BYTES = 4 * 625
_FIRST_RUN = C.first_run_policy()


@functools.lru_cache(maxsize=1)
def _numpy_state_for(numpy_random: Any, _raw_state: object) -> object:
    return numpy_random.get_state(legacy=False)


def _numpy_state(numpy_random: Any) -> object:
    """NumPy is slow to give its state, and most steps do not change it."""
    generator = numpy_random.get_bit_generator()
    if type(generator) is not numpy_random.MT19937:
        return numpy_random.get_state(legacy=False)
    raw_state = ctypes.string_at(generator.ctypes.state_address, _MERSENNE_BYTES)
    return _numpy_state_for(numpy_random, raw_state)


@uncompiled
def _random_state() -> list[tuple[Callable[[Any], object], object]]:
    """Each global generator's state, with the function that restores it."""
    states: list[tuple[Callable[[Any], object], object]] = [
        (torch.set_rng_state, torch.get_rng_state()),
        (random.setstate, random.getstate()),
    ]
    if numpy_random := sys.modules.get("numpy.random"):
        states.append((numpy_random.set_state, _numpy_state(numpy_random)))
    states += [(each.set_state, each.get_state()) for each in torch.cuda.default_generators]
    return states


class _Guarded:
    """Puts this thread under a policy of its own, with or without a scope."""

    def __init__(self, policy: C.Policy) -> None:
        self._policy = policy

    @uncompiled
    def _plan(self) -> tuple[C.Guard, None]:
        return C.own_policy_guard(self._policy), None

    __enter__ = C.enter_method(_plan)
    __exit__ = C.exit_method(None)


@uncompiled
def _check_returned_loss(result: object, calls_before: int) -> None:
    """A step may leave ``backward`` to its caller. One that has not is spared a wait."""
    if not isinstance(result, torch.Tensor) or not result.requires_grad or result.numel() != 1:
        return
    if result.is_cpu or C.backward_calls() == calls_before:
        C.check_returned_loss(result)


@uncompiled
def _rerun(
    call: Callable[[], object], steps_taken: int
) -> tuple[dict[str, Any] | None, str | None]:
    """Runs the step again. The result is the report of its alarm, or the type of another error."""
    eager: Any = contextlib.nullcontext()
    if "torch._dynamo" in sys.modules:
        eager = torch.compiler.set_stance("force_eager")
    strict = dataclasses.replace(
        scope.current_options(), check_nan=True, on_anomaly="raise", max_skips=0, scan="every_op"
    )
    watching, guarded = detect_anomaly(**vars(strict)), _Guarded(C.Policy(strict))
    try:
        with eager, watching, guarded, optimizer.stopping_after(steps_taken):
            calls_before = C.backward_calls()
            _check_returned_loss(call(), calls_before)
    except Exception as error:
        second = stored_report(error) if isinstance(error, AnomalyError) else None
        if second is not None and second["kind"] == "non_finite":
            return second, None
        return None, type(error).__name__
    return None, None


def replay(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs a training step at full speed, compiled or not, testing only its loss and gradients.

    On an alarm it stops before the optimizer writes, restores the random state, clears the bad
    gradients, and runs the step once more, uncompiled and fully watched, to name the line. It then
    always raises `AnomalyError`. The step's other side effects happen twice.
    """
    if not callable(function):
        raise TypeError(f"replay expects a function, got {type(function).__name__}")

    @functools.wraps(function, updated=())
    @transparent
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        states = _random_state()
        steps_before, calls_before = optimizer.steps_taken(), C.backward_calls()
        try:
            with _Guarded(_FIRST_RUN):
                result = function(*args, **kwargs)
                _check_returned_loss(result, calls_before)
                return result
        except AnomalyError as alarm:
            first = stored_report(alarm)
            if first is None or first["kind"] != "non_finite":
                raise
        # Out here the first run's frames, and so its tensors, are gone.
        for restore, state in states:
            restore(state)
        steps_taken = optimizer.steps_taken() - steps_before
        second, other_error = _rerun(lambda: function(*args, **kwargs), steps_taken)
        return C.raise_after_rerun(first, second, other_error, steps_taken > 0)

    # Patches that came and went with each call would cost more than the tests do.
    scope.keep_alarm_patches(run)
    return run
