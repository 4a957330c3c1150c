"""Finds a loader without batches on which a failing line depends, and the line that built it."""

import ast
import weakref
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from torchblame._extension import C
from torchblame._introspect.frames import Owner, owner_of
from torchblame._introspect.paths import own_attributes
from torchblame._introspect.source import position_at
from torchblame._introspect.syntax import name_in, parsed

Loader = DataLoader[object]

_BUILD = DataLoader.__init__.__code__

# These go by address, as a loader need not be hashable.
_built: dict[int, tuple["weakref.ref[Loader]", C.Site]] = {}


class EmptyLoader(NamedTuple):
    facts: dict[str, object]  # These are the fields of its namesake in rejected.h.
    built_at: C.Site | None


def note_built(loader: Loader) -> None:
    key = id(loader)
    if key not in _built:
        _built[key] = weakref.ref(loader, lambda _: _built.pop(key, None)), C.Site()


def _names_in(*nodes: ast.AST) -> set[str]:
    return {name_in(each) for node in nodes for each in ast.walk(node)} - {"", "self"}


def _changed_by(statements: Sequence[ast.AST]) -> set[str]:
    nodes = [each for statement in statements for each in ast.walk(statement)]
    stored = [each for each in nodes if isinstance(getattr(each, "ctx", None), ast.Store)]
    calls = [each.value for each in nodes if isinstance(each, ast.Expr)]
    methods = [each.func for each in calls if isinstance(each, ast.Call)]
    receivers = [each.value for each in methods if isinstance(each, ast.Attribute)]
    return set(map(name_in, [*stored, *receivers])) - {"", "self"}


def _names_behind(frame: FrameType, line: int) -> set[str]:
    """The names that a line reads, those they are assigned from, and the loops that change them."""
    file = parsed(frame.f_code.co_filename)
    nodes = [each for each in file.lines[line] if isinstance(each, ast.expr)] if file else []
    if file is None or not nodes:
        return set()
    function = file.function_around(nodes[0])
    sources: list[tuple[set[str], set[str]]] = []
    for node in ast.walk(function) if function else file.parents:
        if isinstance(node, ast.For):
            sources.append((_changed_by([node.target, *node.body]), _names_in(node.iter)))
        elif isinstance(node, ast.Assign | ast.AugAssign):
            sources.append((_changed_by([node]), _names_in(node.value)))
    names, known = _names_in(*nodes), 0
    while known < (known := len(names)):
        names.update(*(read for changed, read in sources if changed & names))
    return names


def _loaders_named(frame: FrameType, names: set[str]) -> Iterator[tuple[str, Loader]]:
    variables = {**frame.f_globals, **C.variables_of(frame)}
    for name, value in variables.items():
        near: dict[str, Any] = {name: value} if name in names else {}
        if name in names or name == "self":
            attributes = own_attributes(value)
            near |= {f"{name}.{key}": attributes[key] for key in names if key in attributes}
        if name in names and type(value) is dict:
            near |= {f"{name}[{key!r}]": each for key, each in value.items() if type(key) is str}
        for path, each in near.items():
            if issubclass(type(each), _BaseDataLoaderIter):
                yield from ((f"the loader of {path}", found) for found in _loaders_behind(each))
            elif issubclass(type(each), DataLoader):
                yield path, each


def _loaders_behind(iterator: object) -> list[Loader]:
    sampler = own_attributes(iterator).get("_index_sampler")
    living = (reference() for reference, _ in list(_built.values()))
    return [each for each in living if each is not None and each._index_sampler is sampler]


def _facts_of(name: str, loader: Any) -> dict[str, object] | None:
    """A loader asks its dataset and its sampler for their lengths whenever it likes, so we may."""
    try:
        if isinstance(loader.dataset, IterableDataset) or len(loader) > 0:
            return None
        batches = loader.batch_sampler
        size = getattr(batches, "batch_size", None)
        return {
            "name": name,
            "samples": len(loader.dataset),
            "drawn": len(getattr(batches, "sampler", loader.sampler)),
            "batch_size": size if type(size) is int else None,
            "drops_last": getattr(batches, "drop_last", None) is True,
        }
    except Exception:  # A dataset or a sampler need not have a length.
        return None


def empty_loader(unwound: Sequence[tuple[FrameType, int]], message: str) -> EmptyLoader | None:
    """``unwound`` has each frame that the exception has left, with its offset."""
    if message.endswith("but got num_samples=0") and any(f.f_code is _BUILD for f, _ in unwound):
        return EmptyLoader({}, None)
    own = [each for each in unwound if owner_of(each[0].f_code.co_filename, "") == Owner.USER]
    if not own or not _built:
        return None
    frame, offset = own[-1]
    line = position_at(frame.f_code, offset)[0] or 0
    for name, loader in _loaders_named(frame, _names_behind(frame, line)):
        if facts := _facts_of(name, loader):
            return EmptyLoader(facts, _built[id(loader)][1] if id(loader) in _built else None)
    return None
