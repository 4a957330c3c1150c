"""Looks into a batch without running its code, consuming it or waiting for a device."""

import dataclasses
import itertools
import sys
from collections import UserDict, deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from torchblame._extension import C

MAX_ITEMS = 8
MAX_DEPTH = 4
MAX_STRING = 60
MAX_TEXT = 800
MAX_VISITS = 512

_INTEGERS = {getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)}

Entries = Iterator[tuple[object, object]]


def _entries(value: Any) -> tuple[Entries, int] | None:
    """The keys and values of a container that is safe to read, and their number."""
    kind = type(value)  # `isinstance` may run a `__class__` property.
    if issubclass(kind, UserDict):
        return _entries(vars(value).get("data"))
    if issubclass(kind, SimpleNamespace):
        return _entries(vars(value))
    if issubclass(kind, dict):
        return iter(dict.items(value)), dict.__len__(value)
    for base in (list, tuple, deque, set, frozenset):
        if issubclass(kind, base):
            keys = getattr(kind, "_fields", None) or itertools.count()
            return zip(keys, base.__iter__(value), strict=False), base.__len__(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        return ((name, getattr(value, name, None)) for name in names), len(names)
    return None


def values_of(container: object) -> list[object]:
    """The first values of a container that is safe to read. Anything else has none."""
    found = _entries(container)
    return [item for _, item in itertools.islice(found[0], MAX_VISITS // 8)] if found else []


def tensors_in(batch: object) -> Iterator[tuple[str, Tensor]]:
    """Each tensor among the batch's first values, with a path such as "batch['image']"."""
    pending: deque[tuple[str, Any]] = deque([("batch", batch)])
    budget = MAX_VISITS
    while pending:
        path, value = pending.popleft()
        if issubclass(type(value), Tensor):
            yield path, value
        elif budget > 0 and (found := _entries(value)):
            for key, item in itertools.islice(found[0], MAX_VISITS // 8):
                budget -= 1
                if type(item) not in (str, int, float):
                    pending.append((f"{path}[{_scalar_text(key)}]", item))


def _scalar_text(value: Any) -> str:
    kind = type(value)
    for base in (str, bytes):
        if issubclass(kind, base):
            text = base.__getitem__(value, slice(MAX_STRING + 1))
            return repr(text[:MAX_STRING]) + ("..." if len(text) > MAX_STRING else "")
    if kind is int and abs(value) >= 10**MAX_STRING:
        return "<a huge int>"
    # The `repr` of any other class may be slow, or fail, or have effects.
    if value is None or kind in (bool, int, float, complex, range):
        return repr(value)
    if kind.__module__.partition(".")[0] in ("pathlib", "uuid", "datetime"):
        return _scalar_text(str(value))
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(kind, numpy.generic):
        return _scalar_text(numpy.generic.item(value))
    return f"<{kind.__qualname__}>"


def _array_text(value: Any) -> str | None:
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        text = f"ndarray {value.dtype}{list(value.shape)}"
        has_ids = value.ndim == 1 and value.dtype.kind in "iuU"
    elif issubclass(type(value), Tensor):
        text = C.tensor_text(value)
        has_ids = (
            type(value) is Tensor and value.dtype in _INTEGERS and value.is_cpu and value.dim() <= 1
        )
    else:
        return None
    if has_ids and max(value.shape, default=1) <= 2 * MAX_ITEMS:
        text += f" = {value.tolist()}"[: 4 * MAX_STRING]
    return text


def _pieces(value: Any, enclosing: tuple[int, ...]) -> Iterator[str]:
    found = _entries(value)
    if found is None:
        yield _array_text(value) or _scalar_text(value)
        return
    entries, count = found
    kind = type(value)
    is_mapping = issubclass(kind, dict | UserDict)
    is_record = not is_mapping and (hasattr(kind, "_fields") or not hasattr(kind, "__len__"))
    if is_mapping:
        opening, closing = "{", "}"
    elif is_record:
        opening, closing = kind.__name__ + "(", ")"
    else:
        opening, closing = ("(", ")") if kind is tuple else ("[", "]")
    yield opening
    if id(value) in enclosing or (count and len(enclosing) >= MAX_DEPTH):
        yield "..."
    else:
        shown = 2 * MAX_ITEMS if is_mapping or is_record else MAX_ITEMS
        for position, (key, item) in enumerate(itertools.islice(entries, shown)):
            yield ", " if position else ""
            yield f"{_scalar_text(key)}: " if is_mapping else f"{key}=" if is_record else ""
            yield from _pieces(item, (*enclosing, id(value)))
        if count > shown:
            yield f", ... {count - shown} more"
    yield closing


def summarise(batch: object) -> str:
    text = ""
    try:
        for piece in _pieces(batch, ()):
            text += piece
            if len(text) > MAX_TEXT:
                return text[:MAX_TEXT] + " ..."
    except Exception as error:  # A property has failed, or another thread has changed the batch.
        text += f"<{type(error).__name__} while reading>"
    return text
