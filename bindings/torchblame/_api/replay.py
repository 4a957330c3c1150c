"""`replay`: full speed until an alarm, then one watched rerun."""

import contextlib
import ctypes
import functools
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch

from torchblame._api.scopes import detect_anomaly
from torchblame._patches import install as _patches
from torchblame._reports.attach import stored_report
from torchblame._reports.errors import AnomalyError
from torchblame._runtime import answers as _glue
from torchblame._runtime.install import C
from torchblame._util.uncompiled import transparent, uncompiled

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MERSENNE_BYTES = 4 * 625
_TRIPWIRE = C.tripwire_policy()
_RAISE = C.Policy(True, False, None, 0)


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
    def __enter__(self) -> None:
        self._outer = C.swap_own_policy(self._policy)

    @uncompiled
    def __exit__(self, *_: object) -> None:
        C.swap_own_policy(self._outer)


@uncompiled
def _check_returned_loss(result: object) -> None:
    """A step may leave ``backward`` to its caller."""
    if isinstance(result, torch.Tensor) and result.requires_grad and result.numel() == 1:
        C.check_pending_loss(result)


@contextlib.contextmanager
def _stopping_after(steps: int) -> Iterator[None]:
    counter = _patches.optimizer_steps
    outer, counter.limit = counter.limit, counter.value + steps
    try:
        yield
    except _patches.StepRefused:
        pass
    finally:
        counter.limit = outer


def _not_reproduced(data: dict[str, Any], outcome: str) -> dict[str, Any]:
    harm = data["message"].partition(", from ")[0]
    unknown = {**C.blame_frames([])["blame"], "step": data["blame"]["step"], "rank": _glue.rank()}
    return {
        **data,
        "message": f"{harm}, but the replay did not reproduce it",
        "blame": unknown,
        "facts": [],
        "notes": [f"The fault did not recur: the rerun {outcome}."],
        "help": [
            "it may come from compiled kernels, from state that the first run changed, or from a "
            "generator of your own; run under torchblame.detect_anomaly() to catch it as it happens"
        ],
    }


@uncompiled
def _rerun(call: Callable[[], object], first: dict[str, Any], steps_taken: int) -> Exception:
    eager: Any = contextlib.nullcontext()
    if "torch._dynamo" in sys.modules:
        eager = torch.compiler.set_stance("force_eager")
    try:
        with eager, detect_anomaly(), _Guarded(_RAISE), _stopping_after(steps_taken):
            _check_returned_loss(call())
        data = _not_reproduced(first, "was healthy")
    except AnomalyError as error:
        data = stored_report(error) or first
        data["notes"] = [note for note in data["notes"] if not note.startswith("batch: ")]
        data["notes"].append("Found by running the step again, uncompiled and watched.")
        data["losses"] = first["losses"]
        data["help"] = [each for each in first["help"] if "diverging" in each] or data["help"]
    except Exception as error:
        data = _not_reproduced(first, f"raised {type(error).__name__} before it got there")
    if steps_taken:
        data["notes"].append(
            "The step had already changed the weights before the alarm, so the rerun started from "
            "other values."
        )
    return _glue.make_error(data)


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
        steps_before = _patches.optimizer_steps.value
        try:
            with _Guarded(_TRIPWIRE):
                result = function(*args, **kwargs)
                _check_returned_loss(result)
                return result
        except AnomalyError as alarm:
            first = stored_report(alarm)
            if first is None:
                raise
        # Out here the first run's frames, and so its tensors, are gone.
        for restore, state in states:
            restore(state)
        steps_taken = _patches.optimizer_steps.value - steps_before
        raise _rerun(functools.partial(function, *args, **kwargs), first, steps_taken)

    # Patches that came and went with each call would cost more than the tests do.
    _patches.alarms.__enter__()
    weakref.finalize(run, _patches.alarms.__exit__)
    return run
