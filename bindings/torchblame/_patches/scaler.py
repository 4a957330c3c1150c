"""Tells the extension what a ``GradScaler`` has scaled."""

from typing import Any

import torch

from torchblame._extension import C
from torchblame._introspect.batch import tensors_in
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.uncompiled import transparent


@wrapping
def _scale(original: Function) -> Function:
    @transparent
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self._enabled and self._scale is not None and not torch.compiler.is_compiling():
            pairs = zip(tensors_in(outputs), tensors_in(scaled), strict=False)
            for (_, loss), (_, product) in pairs:
                C.note_scaled_loss(loss, product, self._scale)
        return scaled

    return scale


PATCHES = [Patch("torch.amp.GradScaler.scale", _scale, "knowing of loss scaling")]
