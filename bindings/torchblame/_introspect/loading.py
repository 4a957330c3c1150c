"""Says why a checkpoint did not fit its model, and where it was saved or the model wrapped."""

import itertools
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect.layer_call import LayerCall
from torchblame._introspect.registrations import wrapping_of

_LOAD = Module.load_state_dict.__code__
_MAX_CHECKPOINTS = 64
_MAX_ENTRIES = 32

# The latest line that has saved each set of keys is kept under the hash of that set.
_saved_at: dict[int, C.Site] = {}


def _hash_of_keys(state: Any) -> int | None:
    first = next(iter(dict.values(state)), None) if issubclass(type(state), dict) else None
    if not issubclass(type(first), Tensor) or any(type(key) is not str for key in dict.keys(state)):
        return None
    return hash(frozenset(dict.keys(state)))


def note_checkpoint(saved: Any) -> None:
    """The running line saves a ``state_dict``, or a small dictionary that has some."""
    if not issubclass(type(saved), dict):
        return
    site = C.Site()
    for state in [saved, *itertools.islice(dict.values(saved), _MAX_ENTRIES)]:
        if (key := _hash_of_keys(state)) is not None:
            _saved_at.pop(key, None)
            _saved_at[key] = site
    for oldest in list(_saved_at)[:-_MAX_CHECKPOINTS]:
        _saved_at.pop(oldest, None)


def _is_refused_load(finished: Sequence[FrameType]) -> bool:
    return bool(finished) and finished[-1].f_code is _LOAD


def _part_between(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """The one name which, left out of the `longer` keys wherever it stands, gives the `shorter`."""
    wanted = set(shorter)
    for part in longer[0].split(".")[:-1] if longer and wanted else ():
        if wanted == {".".join(each for each in key.split(".") if each != part) for key in longer}:
            return part
    return None


def wrapped_keys(finished: Sequence[FrameType]) -> dict[str, object] | None:
    """The fields of `WrappedKeys` in exceptions/report/rejected.h."""
    if not _is_refused_load(finished):
        return None
    values = finished[-1].f_locals
    # A batch norm does not miss its counter if the checkpoint has nothing under its name.
    missing, unexpected = (
        [key for key in values.get(name, []) if not key.endswith("num_batches_tracked")]
        for name in ("missing_keys", "unexpected_keys")
    )
    for is_saved, keys in ((True, (unexpected, missing)), (False, (missing, unexpected))):
        if part := _part_between(*keys):
            return {"part": part, "is_in_saved": is_saved}
    return None


def lines_behind_keys(finished: Sequence[FrameType]) -> Iterator[tuple[str, C.Site]]:
    """The lines that have given a refused checkpoint or its model their keys, with their roles."""
    if not _is_refused_load(finished):
        return
    values, wrapped = finished[-1].f_locals, wrapped_keys(finished)
    is_models = wrapped is not None and not wrapped["is_in_saved"]
    saved_at = _saved_at.get(_hash_of_keys(values.get("state_dict")) or 0)
    if saved_at and not is_models:
        yield "checkpoint", saved_at
    keys = values["missing_keys" if is_models else "unexpected_keys"]
    if wrapped and (site := wrapping_of(str(wrapped["part"]), keys)):
        yield "wrapper", site


def unfit_weight(finished: Sequence[FrameType], message: str) -> LayerCall | None:
    """The first saved tensor that torch has refused for its shape, and its counterpart."""
    if not _is_refused_load(finished) or "size mismatch for " not in message:
        return None
    key = message.partition("size mismatch for ")[2].partition(": ")[0]
    *path, name = key.split(".")
    owner, saved = finished[-1].f_locals["self"], finished[-1].f_locals["state_dict"].get(key)
    for each in path:
        owner = vars(owner).get("_modules", {}).get(each) if owner is not None else None
    tables = (vars(owner)[each] for each in ("_parameters", "_buffers") if owner is not None)
    own = next((table[name] for table in tables if name in table), None)
    if not isinstance(own, Tensor) or not isinstance(saved, Tensor):
        return None
    return LayerCall("load_state_dict", {"saved tensor": saved, "weight": own}, "shape")
