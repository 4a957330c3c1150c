"""Finds the line at which a dataset of the program's gives its samples."""

import dis
import functools
import types

from torch.utils.data import ConcatDataset, IterableDataset, Subset

from torchblame._extension import C
from torchblame._introspect.frames import Owner, describe_position, owner_of
from torchblame._introspect.paths import own_attributes

_PLACE = ("file", "line", "function", "source", "column", "end_column")


def _code_of(dataset: object) -> types.CodeType | None:
    kind = type(dataset)
    if kind is Subset:
        return _code_of(own_attributes(dataset).get("dataset"))
    if kind is ConcatDataset:
        codes = {_code_of(each) for each in own_attributes(dataset).get("datasets", ())}
        return codes.pop() if len(codes) == 1 else None
    if issubclass(kind, IterableDataset):
        method: object = kind.__iter__
    else:
        method = getattr(kind, "__getitems__", None) or getattr(kind, "__getitem__", None)
    return method.__code__ if type(method) is types.FunctionType else None


@functools.lru_cache(maxsize=32)
def _source_with(code: types.CodeType | None) -> C.BatchSource:
    if code is None or owner_of(code.co_filename, "") != Owner.USER:
        return C.BatchSource({})
    instructions = list(dis.get_instructions(code))
    lines = {
        name: {each.positions for each in instructions if each.opname == name and each.positions}
        for name in ("YIELD_VALUE", "RETURN_VALUE")
    }
    exits = lines["YIELD_VALUE"] or lines["RETURN_VALUE"]
    # Of several exits, none is known to be the one, so the function stands for them.
    position = tuple(exits.pop()) if len(exits) == 1 else (code.co_firstlineno, None, None, None)
    frame = describe_position(code, position, "")
    return C.BatchSource({"sample_line": {name: getattr(frame, name) for name in _PLACE}})


def source_of(dataset: object) -> C.BatchSource:
    return _source_with(_code_of(dataset))
