"""Lightning's learning-rate finder lets the run diverge on purpose, and then restores it."""

from torchblame._extension import C
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.uncompiled import transparent


@wrapping
def _lr_find(original: Function) -> Function:
    @transparent
    def lr_find(*args: object, **kwargs: object) -> object:
        ignoring = C.ignore_entry()
        try:
            ignoring.open()
            return original(*args, **kwargs)
        finally:
            ignoring.close()

    return lr_find


PATCHES = [
    Patch(f"{package}.callbacks.lr_finder", "LearningRateFinder.lr_find", _lr_find, "knowing of it")
    for package in ("lightning.pytorch", "pytorch_lightning")
]
