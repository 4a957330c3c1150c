"""Sees what ``torch.save`` is given: the keys of a checkpoint, and any NaN."""

import threading

from torchblame._extension import C
from torchblame._introspect import loading
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent, uncompiled


class _Saving(threading.local):
    is_under_way = False


_saving = _Saving()
_note_checkpoint = uncompiled(loading.note_checkpoint)


@wrapping
def _save(original: Function) -> Function:
    @transparent
    def save(*args: object, **kwargs: object) -> object:
        has_saved, _saving.is_under_way = False, True
        try:
            result = original(*args, **kwargs)
            has_saved = True
            without_failing(_note_checkpoint, args[0] if args else None)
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
    Patch("torch.serialization", "_save", _save, "seeing what is saved"),
    Patch("torch.serialization", "_legacy_save", _save, "seeing what is saved"),
    Patch("torch._utils", "_get_obj_state", _get_state_for_pickling, "finding saved NaNs"),
]
