"""Spells the way from a variable to an object as the program would, and runs none of its code."""

import collections
import functools
import itertools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torchblame._extension import C

CACHE = type(functools.cache(len))
_MAX_STEPS = 12
_MAX_ITEMS = 100_000
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")


class Root(NamedTuple):
    name: str
    value: object
    file: str
    function: str | None  # It is None for a global.
    is_users: bool


class Step(NamedTuple):
    text: str  # An example is ".outputs" or "['loss']".
    name: str | None = None  # The source calls what it leads to by this name,
    key: object = None  # or has this constant in brackets.


def own_attributes(value: object) -> dict[str, Any]:
    if issubclass(type(value), type):
        return dict(type.__dict__["__dict__"].__get__(value))
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if type(found) is dict else {}


def _slots(value: object) -> Iterator[tuple[str, object]]:
    for cls in type(value).__mro__:
        for name, slot in own_attributes(cls).items():
            if type(slot) is types.MemberDescriptorType:
                try:
                    yield name, slot.__get__(value)
                except AttributeError:
                    continue


def _find(pairs: Iterable[tuple[Any, object]], child: object) -> list[Any]:
    return [key for key, value in itertools.islice(pairs, _MAX_ITEMS) if value is child][:1]


def _into_container(parent: Any, child: object) -> Step | None:
    for base in (list, tuple, collections.deque):
        if issubclass(type(parent), base):
            positions = _find(enumerate(base.__iter__(parent)), child)
            return Step(f"[{positions[0]}]") if positions else None
    for key in _find(dict.items(parent), child) if issubclass(type(parent), dict) else ():
        return Step(f"[{key!r}]", key=key) if type(key) in (str, int) else Step("[...]")
    return None


def _step_between(parent: Any, child: object) -> Step:
    if type(parent) is types.FrameType:
        for name in _find(C.variables_of(parent).items(), child):
            return Step(f" > {parent.f_code.co_name}: {name}", name)
    named = itertools.chain(own_attributes(parent).items(), _slots(parent))
    for name in _find(named, child):
        return Step(f".{name}", name)
    return _into_container(parent, child) or Step("")


def steps_along(path: Sequence[Any]) -> list[Step]:
    """The steps from the first object of ``path`` to its last."""
    steps: list[Step] = []
    rest = list(path if len(path) <= 2 * _MAX_STEPS else path[: 2 * _MAX_STEPS])
    while len(rest) > 1:
        parent, child, *further = rest
        used = 1
        if type(parent) is types.FunctionType and child is parent.__closure__ and further:
            cells = zip(parent.__code__.co_freevars, child or (), strict=True)
            (name,) = _find(cells, further[0])
            step, used = Step(f".<closure>.{name}", name), 3
        elif further and child is own_attributes(parent):
            (name, *_), used = _find(dict.items(child), further[0]) or ["?"], 2
            if name in _MODULE_TABLES and len(further) > 1:
                (name, *_), used = _find(dict.items(further[0]), further[1]) or ["?"], 3
            step = Step(f".{name}", str(name))
        else:
            step = _step_between(parent, child)
        steps.append(step)
        rest = rest[used:]
        if type(parent) is CACHE:
            break
    return steps + [Step("...")] * (len(path) > 2 * _MAX_STEPS)


def name_of(root: Root, path: Sequence[object]) -> str:
    caches = [place for place, each in enumerate(path) if type(each) is CACHE]
    steps = steps_along(path[: caches[0] + 1] if caches else path)
    name = root.name + "".join(step.text for step in steps)
    if root.function and not root.is_users and not any(step.name for step in steps):
        name += f" (in {root.function})"
    return f"the cache of {name}" if caches else name
