"""Finds the generators of random numbers that a dataset may draw from, and reads their states."""

import itertools
import pickle
import random
import sys
import zlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from torchblame._introspect.paths import own_attributes

_MAX_OBJECTS, _MAX_DEPTH, _MAX_ITEMS = 400, 5, 32
_PLAIN = (int, str, float, bool, bytes, property, type(None))


class State(NamedTuple):
    whole: int
    stream: int  # This changes with a new seed, and not with a few draws.


def _digest(value: object) -> int:
    return zlib.crc32(pickle.dumps(value))


def state_of(generator: Any) -> State | None:
    numpy: Any = sys.modules.get("numpy.random")
    if type(generator) is random.Random:
        words = generator.getstate()[1]
        return State(_digest(words), _digest(words[:-1]))
    if type(generator) is torch.Generator and generator.device.type == "cpu":
        return State(zlib.crc32(bytes(generator.get_state().tolist())), generator.initial_seed())
    if numpy and type(generator) in (numpy.Generator, numpy.RandomState):
        is_new = type(generator) is numpy.Generator
        state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
        words = state["state"]
        return State(_digest(state), _digest(words.get("inc", words.get("key", words))))
    return None


def _parts(value: object) -> Iterator[tuple[str, object]]:
    if type(value) in (list, tuple):
        items: Any = value
        yield from ((f"[{index}]", each) for index, each in enumerate(items[:_MAX_ITEMS]))
    elif not issubclass(type(value), type | Module | torch.Tensor | ModuleType):
        for owner in (value, *type(value).__mro__[:-1]):
            attributes = itertools.islice(own_attributes(owner).items(), 4 * _MAX_ITEMS)
            yield from (
                (f".{name}", each) for name, each in attributes if not str(name).startswith("__")
            )


def generators_of(dataset: object) -> dict[str, object]:
    """They are named as the program would, and include the global ones."""
    numpy: Any = sys.modules.get("numpy.random")
    shared = {"random": random.random.__self__, "torch's own generator": torch.default_generator}  # type: ignore[attr-defined]
    found: dict[str, object] = shared | ({"numpy.random": numpy.mtrand._rand} if numpy else {})
    kinds = {type(each) for each in found.values()} | ({numpy.Generator} if numpy else set())
    names = getattr(getattr(type(dataset), "__getitem__", None), "__globals__", {})
    found |= {name: each for name, each in list(names.items()) if type(each) in kinds}
    pending = [("dataset", dataset, 0)]
    for name, value, depth in pending:
        if type(value) in kinds:
            found[name] = value
        elif depth < _MAX_DEPTH and len(pending) < _MAX_OBJECTS:
            parts = (
                each for each in _parts(value) if not callable(each[1]) or own_attributes(each[1])
            )
            pending += [
                (name + step, each, depth + 1) for step, each in parts if type(each) not in _PLAIN
            ]
    return found
