"""Finds in the source the line that stores into a container, or assigns to a variable."""

import ast
import linecache
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchblame._introspect.dataflow import STORING, Spread
from torchblame._introspect.frames import Frame, Owner, Role, owner_of
from torchblame._introspect.paths import CACHE, Root, own_attributes, steps_along
from torchblame._introspect.syntax import Position, SourceFile, name_in, parsed

_MAX_FILES = 16


class _Store(NamedTuple):
    path: str
    file: SourceFile
    node: ast.expr | ast.stmt
    target: ast.expr  # This is what gets an entry, or a new value.
    values: Sequence[ast.AST]
    adds_entry: bool


def _stores_in(path: str) -> Iterator[_Store]:
    file = parsed(path)
    if file is None:
        return
    for node in file.parents:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in STORING:
                yield _Store(path, file, node, node.func.value, [*node.args, *node.keywords], True)
        elif isinstance(node, ast.AugAssign):
            yield _Store(path, file, node, node.target, [node.value], True)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in (part for each in targets for part in getattr(each, "elts", [each])):
                if isinstance(target, ast.Subscript):
                    yield _Store(path, file, node, target, [node.value], True)
                elif not _is_empty(node.value):
                    yield _Store(path, file, node, target, [node.value], False)


def _is_empty(value: ast.expr) -> bool:
    """True for what a container or a total begins as."""
    parts = ast.walk(value)
    return not any(isinstance(each, ast.Name) for each in parts) or name_in(
        getattr(value, "func", value)
    ) in ("list", "dict", "set", "deque", "defaultdict", "OrderedDict")


def _spells(target: ast.expr, name: str, keys: Sequence[object]) -> bool:
    """Whether ``history["loss"]``, say, may be the container of that name under those keys."""
    written: list[ast.expr] = []
    while True:
        if isinstance(target, ast.Subscript):
            written.insert(0, target.slice)
            target = target.value
        elif (
            isinstance(target, ast.Call) and isinstance(target.func, ast.Attribute) and target.args
        ):
            written.insert(0, target.args[0])  # As in `setdefault(key, [])`.
            target = target.func.value
        else:
            break
    constants = (
        (each.value, key)
        for each, key in zip(written, keys, strict=False)
        if isinstance(each, ast.Constant) and key is not None
    )
    return name_in(target) == name and all(given == key for given, key in constants)


def _files_of(value: Any) -> Iterator[str]:
    if type(value) is types.FunctionType:
        yield value.__code__.co_filename
    for cls in value.__mro__ if type(value) is type else type(value).__mro__:
        module = sys.modules.get(own_attributes(cls).get("__module__", ""))
        if type(file := own_attributes(module).get("__file__")) is str:
            yield file


def _frame_at(path: str, file: SourceFile, node: ast.expr | ast.stmt) -> Frame:
    names = [getattr(each, "name", "") for each in file.around(node)]
    function = ".".join(filter(None, reversed(names))) or "<module>"
    source = linecache.getline(path, node.lineno).rstrip()
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    owner = owner_of(path, "")
    return Frame(path, node.lineno, function, owner, Role.PLAIN, None, source, node.col_offset, end)


def _decorator_of(cache: Any) -> Frame | None:
    code = getattr(own_attributes(cache).get("__wrapped__"), "__code__", None)
    file = parsed(code.co_filename) if code else None
    if code is None or file is None:
        return None
    functions = (each for each in file.functions[code.co_name] if each.decorator_list)
    own = [each for each in functions if each.decorator_list[0].lineno == code.co_firstlineno]
    decorators = [d for each in own for d in each.decorator_list if "cache" in ast.unparse(d)]
    return _frame_at(code.co_filename, file, decorators[0]) if decorators else None


def _choose(stores: Sequence[_Store], origin: Sequence[Position], follows: bool) -> _Store | None:
    """The store that is on the stack of ``origin``, or else the first that gets its value."""
    for at in reversed(origin):
        for store in stores:
            if store.path == at.file and store.node.lineno <= at.line <= (
                store.node.end_lineno or 0
            ):
                return store
    reached = Spread(origin).nodes if follows and stores else {}
    return next((each for each in stores if any(part in reached for part in each.values)), None)


def _stores_near(root: Root, path: Sequence[object], other_files: Sequence[str]) -> list[_Store]:
    files = [root.file, *(file for each in path[-8:] for file in _files_of(each)), *other_files]
    readable = [each for each in dict.fromkeys(files) if owner_of(each, "") != Owner.FRAMEWORK]
    return [store for each in readable[:_MAX_FILES] for store in _stores_in(each)]


def _naming(stores: Sequence[_Store], root: Root, path: Sequence[object]) -> list[_Store]:
    name, is_local = root.name.rpartition(".")[2], root.function is not None
    keys: list[object] = []
    for step in steps_along(path):
        if step.name is None:
            keys.append(step.key)
        else:
            name, keys, is_local = step.name, [], False

    def is_in_scope(store: _Store) -> bool:
        functions = (getattr(each, "name", "") for each in store.file.around(store.node))
        return not is_local or (store.path == root.file and root.function in functions)

    return [each for each in stores if _spells(each.target, name, keys) and is_in_scope(each)]


def store_into(
    root: Root,
    path: Sequence[object],
    is_container: bool,
    origins: Sequence[Sequence[Position]],
    running_files: Sequence[str],
) -> tuple[Frame, bool] | None:
    """The line that stores into the last object of ``path``, and whether it is a cache's.

    ``origins`` are the stacks that have made its tensors, with the largest share first.
    """
    for cache in (each for each in path if type(each) is CACHE):
        frame = _decorator_of(cache)
        return (frame, True) if frame else None
    origin = origins[0] if origins else ()
    stores = _stores_near(root, path, [*(at.file for at in origin if at.is_users), *running_files])
    named = _naming(stores, root, path)
    if is_container:
        named = [each for each in named if each.adds_entry] or named
    # One line that adds to a container is the line, whatever is known of the tensors.
    is_settled = len(named) == 1 and (not origin or (is_container and named[0].adds_entry))
    store = named[0] if is_settled else _choose(named, origin, is_container)
    if store is None and is_container:  # It is filled under another name.
        store = _choose([each for each in stores if each.adds_entry], origin, True)
    return (_frame_at(store.path, store.file, store.node), False) if store else None
