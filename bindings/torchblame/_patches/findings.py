"""Shows the detectors of findings what runs no op: new weights, schedules, modes and epochs."""

import functools
import inspect
import sys
from types import CodeType
from typing import Any

import torch
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from torchblame._extension import C
from torchblame._introspect import registrations
from torchblame._introspect.callee import TORCH
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._runtime import modes, repeats
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent, uncompiled

_TORCHS_TRAIN = getattr(inspect.unwrap(torch.nn.Module.train), "__code__", None)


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
def _switching_mode(original: Function) -> Function:
    @transparent
    def train(self: torch.nn.Module, mode: bool = True) -> object:
        if _is_seeking():
            _note_switch(self, mode)
        return original(self, mode)

    return train


def _is_of_mode(code: CodeType) -> bool:
    return code.co_name in ("train", "eval") and code.co_varnames[:1] == ("self",)


@uncompiled
def _note_switch(module: torch.nn.Module, mode: object) -> None:
    """A module may have a `train` of its own between ours and that of its parent."""
    caller = sys._getframe(1).f_back
    while caller and caller.f_code is not _TORCHS_TRAIN and _is_of_mode(caller.f_code):
        caller = caller.f_back
    if caller and caller.f_code is not _TORCHS_TRAIN and isinstance(mode, bool):
        is_programs_own = not caller.f_code.co_filename.startswith(TORCH)
        without_failing(modes.note_call, module, mode, is_programs_own)


@wrapping
def _beginning_pass(original: Function) -> Function:
    @uncompiled
    def __iter__(self: object) -> object:
        indices = original(self)
        if _is_seeking():
            without_failing(repeats.note_pass, self, indices)
        return indices

    return __iter__


@wrapping
def _beginning_batches(original: Function) -> Function:
    @uncompiled
    def __iter__(self: object) -> object:
        batches = original(self)
        without_failing(modes.note_loader_pass, self, batches)
        return batches

    return __iter__


PATCHES = [
    Patch("torch.utils.data", "BatchSampler.__iter__", _beginning_batches, "passes that sample"),
    Patch("torch.nn", "Module.train", _switching_mode, "the modes of models"),
    Patch(
        "torch.utils.data", "DistributedSampler.__iter__", _beginning_pass, "the order of epochs"
    ),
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
