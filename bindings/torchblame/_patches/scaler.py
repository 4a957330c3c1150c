"""Tells the extension what a ``GradScaler``, or any subclass of it, has scaled."""

from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from torchblame._extension import C
from torchblame._patches.patch import Function, Patches, wrapping
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent


@wrapping
def _scale(original: Function) -> Function:
    @transparent
    def scale(self: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(self, *args, **kwargs)
        factor = getattr(self, "_scale", None)
        if isinstance(factor, torch.Tensor) and not torch.compiler.is_compiling():
            losses = args[0] if args else list(kwargs.values())
            without_failing(C.note_scaled_losses, losses, scaled, factor)
        return scaled

    return scale


def _add_with_subclasses(patches: Patches, scaler: type) -> None:
    if callable(vars(scaler).get("scale")):
        patches.add(scaler, "scale", _scale)
    subclasses: list[type] = type.__subclasses__(scaler)
    for subclass in subclasses:
        _add_with_subclasses(patches, subclass)


def add_to(patches: Patches) -> None:
    """Patches the classes that exist now, and those that are defined while the patches are held."""

    def announce_subclasses(original: Any) -> object:
        def __init_subclass__(cls: type[GradScaler], /, **kwargs: object) -> None:
            inherited = super(GradScaler, cls).__init_subclass__
            (original.__get__(None, cls) if original else inherited)(**kwargs)
            _add_with_subclasses(patches, cls)

        return classmethod(__init_subclass__)

    patches.add(GradScaler, "__init_subclass__", announce_subclasses)
    _add_with_subclasses(patches, GradScaler)
