"""Shows the detectors of findings what runs no op: new weights, schedules and saving."""

import functools
import threading
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from torchblame._extension import C
from torchblame._introspect import registrations
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent, uncompiled


class _Saving(threading.local):
    is_under_way = False


_saving = _Saving()


def _is_seeking() -> bool:
    return not torch.compiler.is_compiling() and C.is_seeking_findings()


@uncompiled
def _before_registration(module: torch.nn.Module, name: str, value: object) -> None:
    if _is_seeking():
        without_failing(registrations.note_registration, module, name, value)


@wrapping
def _enter_schedule(original: Function) -> Function:
    @transparent
    def __enter__(self: Any) -> object:
        if _is_seeking():
            C.note_schedule(id(getattr(getattr(self, "o", None), "optimizer", None)))
        return original(self)

    return __enter__


@wrapping
def _save(original: Function) -> Function:
    @transparent
    def save(*args: object, **kwargs: object) -> object:
        has_saved, _saving.is_under_way = False, True
        try:
            result = original(*args, **kwargs)
            has_saved = True
            return result
        finally:
            _saving.is_under_way = False
            without_failing(C.end_saving, has_saved)

    return save


@wrapping
def _get_state_for_pickling(original: Function) -> Function:
    @transparent
    def get_state(tensor: object) -> object:
        if _saving.is_under_way:
            without_failing(C.note_saving, tensor)
        return original(tensor)

    return get_state


PATCHES = [
    # Unlike `step`, this is not overridden, and gives no warning whose line a wrapper would shift.
    Patch(
        "torch.optim.lr_scheduler",
        "_enable_get_lr_call.__enter__",
        _enter_schedule,
        "the line of a scheduler",
    ),
    Patch("torch.serialization", "_save", _save, "finding saved NaNs"),
    Patch("torch.serialization", "_legacy_save", _save, "finding saved NaNs"),
    Patch("torch._utils", "_get_obj_state", _get_state_for_pickling, "finding saved NaNs"),
]


@functools.cache
def install_hooks() -> None:
    """These stay for good, as another thread may be going through torch's tables of hooks."""
    register_module_parameter_registration_hook(_before_registration)
    register_module_module_registration_hook(_before_registration)
