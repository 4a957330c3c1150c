"""Reads from the finished frame of `load_state_dict` why a checkpoint did not fit its model."""

from collections.abc import Sequence
from types import FrameType

from torch import Tensor
from torch.nn import Module

from torchblame._introspect.layer_call import LayerCall

_LOAD = Module.load_state_dict.__code__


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
