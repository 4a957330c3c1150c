"""Lets the extension look for harm before and after each step of an optimizer."""

import contextlib
import functools
import threading
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchblame._extension import C
from torchblame._introspect import optimizers
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent, uncompiled

_Call = tuple[tuple[Any, ...], dict[str, Any]]


# These mirror `OptimizerKind` in anomaly/session/optimizer_step.h. An enum is slow to read.
_PLAIN, _UNKNOWN, _SEARCHING, _SCALED = range(4)


class _StepCount(threading.local):
    taken = 0
    limit: int | None = None


class _StepRefused(BaseException):
    """Ends a rerun that has got further than the first run, before it changes the weights."""


_steps = _StepCount()


def steps_taken() -> int:
    """The optimizer steps of this thread so far."""
    return _steps.taken


@contextlib.contextmanager
def stopping_after(steps: int) -> Iterator[None]:
    """Leaves the block quietly if this thread is about to take one optimizer step more."""
    outer, _steps.limit = _steps.limit, _steps.taken + steps
    try:
        yield
    except _StepRefused:
        pass
    finally:
        _steps.limit = outer


def _is_watched() -> bool:
    return not torch.compiler.is_compiling() and C.is_guarding_steps()


def _kind_of(optimizer: Any, kwargs: dict[str, object]) -> int:
    if "found_inf" in vars(optimizer) or "grad_scaler" in kwargs:
        return _SCALED
    if isinstance(optimizer, torch.optim.LBFGS):
        return _SEARCHING
    # A hook of this optimizer's runs after ours, and may still mend the gradients.
    has_hooks = bool(getattr(optimizer, "_optimizer_step_pre_hooks", None))
    is_torchs = getattr(type(optimizer).step, "__module__", "").startswith("torch.optim.")
    return _PLAIN if is_torchs and not has_hooks else _UNKNOWN


def _describe(optimizer: Any, kwargs: dict[str, object]) -> tuple[object, int]:
    optimizers.remember(optimizer)
    return getattr(optimizer, "param_groups", ()), _kind_of(optimizer, kwargs)


def _is_inner_step(optimizer: object) -> bool:
    """True in the ``super().step()`` of a subclass, for which torch runs the hooks once more."""
    steps = (
        frame
        for frame, _ in traceback.walk_stack(None)
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
    )
    next(steps, None)
    return any(frame.f_locals.get("self") is optimizer for frame in steps)


@uncompiled
def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    if not _is_watched():
        return None
    groups, kind = without_failing(_describe, optimizer, kwargs) or ((), _UNKNOWN)
    closure = kwargs.get("closure") or next(filter(callable, args[1:]), None)
    C.before_optimizer_step(id(optimizer), groups, kind, closure is not None)
    if closure is None and _steps.taken == _steps.limit:
        raise _StepRefused
    # Other optimizers may expect more of their closure than that it can be called.
    if closure is None or kind not in (_PLAIN, _SEARCHING):
        return None
    watched = functools.partial(C.run_closure, closure, id(optimizer), groups, kind)
    return (
        tuple(watched if each is closure else each for each in args),
        {name: watched if each is closure else each for name, each in kwargs.items()},
    )


@uncompiled
def _after_step(optimizer: Any, _args: object, kwargs: dict[str, Any]) -> None:
    if not _is_watched():
        return
    groups, kind = without_failing(_describe, optimizer, kwargs) or ((), _UNKNOWN)
    if kind == _PLAIN or not _is_inner_step(optimizer):
        _steps.taken += 1
        C.after_optimizer_step(groups, kind)


@wrapping
def _announce(original: Function) -> Function:
    @transparent
    def _patch_step_function(self: Any) -> None:
        original(self)
        if not torch.compiler.is_compiling():
            without_failing(optimizers.note_made, self)
            C.note_optimizer(id(self))

    return _patch_step_function


@wrapping
def _load_state_dict(original: Function) -> Function:
    @transparent
    def load_state_dict(self: Any, *args: object, **kwargs: object) -> object:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_compiling() and C.is_scanning_ops():
            without_failing(C.note_loaded_state, (each for *_, each in optimizers.state_of(self)))
        return result

    return load_state_dict


PATCHES = [
    Patch("torch.optim", "Optimizer.load_state_dict", _load_state_dict, "the origin of its state"),
    Patch(
        "torch.optim", "Optimizer._patch_step_function", _announce, "knowing of optimizers early"
    ),
]


@functools.cache
def install_hooks() -> None:
    """These stay for good: to remove one would break a step that is going through the hooks."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
