"""Lets the extension look for harm before and after each step of an optimizer."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchblame._extension import C
from torchblame._introspect import optimizers
from torchblame._util.uncompiled import uncompiled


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


@uncompiled
def _before_step(optimizer: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    if not _is_watched():
        return
    optimizers.remember(optimizer)
    has_closure = kwargs.get("closure") is not None or any(map(callable, args[1:]))
    skips_by_itself = hasattr(optimizer, "found_inf") or "grad_scaler" in kwargs
    C.before_optimizer_step(optimizer.param_groups, has_closure or skips_by_itself)
    if _steps.taken == _steps.limit and not has_closure:
        raise _StepRefused


@uncompiled
def _after_step(*_: object) -> None:
    if _is_watched():
        _steps.taken += 1
        C.after_optimizer_step()


@functools.cache
def install_hooks() -> None:
    """These stay for good: to remove one would break a step that is going through the hooks."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
