"""Shows the detectors of findings what runs no op: new weights and schedules."""

import functools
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


PATCHES = [
    # Unlike `step`, this is not overridden, and gives no warning whose line a wrapper would shift.
    Patch(
        "torch.optim.lr_scheduler",
        "_enable_get_lr_call.__enter__",
        _enter_schedule,
        "the line of a scheduler",
    ),
]


@functools.cache
def install_hooks() -> None:
    """These stay for good, as another thread may be going through torch's tables of hooks."""
    register_module_parameter_registration_hook(_before_registration)
    register_module_module_registration_hook(_before_registration)
