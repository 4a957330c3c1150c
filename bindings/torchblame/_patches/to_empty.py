"""Lets the extension know of weights that have got memory and no values, which runs no op."""

import torch

from torchblame._extension import C
from torchblame._introspect.modules import state_of
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent, uncompiled


@uncompiled
def _note(module: torch.nn.Module, recurse: object) -> None:
    parameters, buffers = state_of([module])
    if not recurse:
        parameters, buffers = list(module._parameters.values()), list(module._buffers.values())
    C.note_unwritten([*parameters, *buffers])


@wrapping
def _to_empty(original: Function) -> Function:
    @transparent
    def to_empty(self: torch.nn.Module, *args: object, **kwargs: object) -> object:
        result = original(self, *args, **kwargs)
        if not torch.compiler.is_compiling() and C.is_scanning_ops():
            without_failing(_note, self, kwargs.get("recurse", True))
        return result

    return to_empty


PATCHES = [Patch("torch.nn", "Module.to_empty", _to_empty, "knowing of uninitialised weights")]
