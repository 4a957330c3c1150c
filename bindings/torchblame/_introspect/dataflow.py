"""Follows a value through the source by its names, once it has left torch and no op sees it.

The order of statements is not regarded, so an answer says only where the value may go.
"""

import ast
import functools
import linecache
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_STORING = {"append", "extend", "add", "insert", "update", "setdefault", "put", "appendleft"}
_NOT_THE_VALUE = {"shape", "dtype", "ndim", "device"}
_NAN_TESTS = {
    *("isnan", "isfinite", "isna", "isnull", "notna", "notnull", "dropna", "fillna"),
    *("masked_invalid", "fix_invalid", "fmax", "fmin", "where", "masked_array"),
}


class Position(NamedTuple):
    file: str
    line: int  # It is 0 if the file no longer holds the code.
    column: int | None
    end_column: int | None
    is_users: bool


class _File:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents: dict[ast.AST, ast.AST] = {}
        self.reads: dict[str, list[ast.AST]] = defaultdict(list)  # An attribute has a leading dot.
        self.functions: dict[str, list[_Function]] = defaultdict(list)
        self.lines: dict[int, list[ast.expr | ast.stmt]] = defaultdict(list)
        for node in ast.walk(tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Name):
                self.reads[node.id].append(node)
            elif isinstance(node, ast.Attribute):
                self.reads["." + node.attr].append(node)
            elif isinstance(node, _Function):
                self.functions[node.name].append(node)
            if isinstance(node, ast.expr | ast.stmt):
                self.lines[node.lineno].append(node)
            # Python places a call of a method on the line of the method's name.
            if isinstance(node, ast.Call) and node.func.end_lineno not in (None, node.lineno):
                self.lines[node.func.end_lineno or 0].append(node)

    def function_around(self, node: ast.AST) -> _Function | None:
        while (outer := self.parents.get(node)) and not isinstance(outer, _Function):
            node = outer
        return outer

    def scope_of(self, name: str, node: ast.AST) -> _Function | None:
        """The function whose variable a name at ``node`` is, or None for a global."""
        function = self.function_around(node)
        while function and name not in _locals_of(function):
            function = self.function_around(function)
        return function

    def node_at(self, at: Position) -> ast.AST | None:
        nodes = self.lines[at.line]
        ending = [each for each in nodes if each.end_col_offset == at.end_column]
        exact = [each for each in ending or nodes if each.col_offset == at.column]
        calls = [each for each in ending or nodes if isinstance(each, ast.Call)]
        expressions = [each for each in exact if isinstance(each, ast.expr)]
        return next(iter(expressions or exact or calls), None)


@functools.lru_cache(maxsize=64)
def _locals_of(function: _Function) -> set[str]:
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    shared = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    return (stored | {n.arg for n in nodes if isinstance(n, ast.arg)}) - shared


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> _File | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return _File(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return None


def _located(at: Position) -> tuple[_File, ast.AST] | None:
    file = _parsed("".join(linecache.getlines(at.file)))
    node = file.node_at(at) if file else None
    return (file, node) if file and node else None


def _name_of(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


class _Spread:
    """All that may hold the value which the innermost line of a stack has computed."""

    def __init__(self, stack: Sequence[Position], through_calls: bool = True) -> None:
        self._through_calls = through_calls  # What is computed from the value then counts as it.
        # The code of a package is read only where the value starts, as its files are long.
        near = [at for at in stack[:-1] if at.is_users] + list(stack[-1:])
        self._calls = [found for at in near if (found := _located(at))]
        self._files = {file for file, _ in self._calls}
        self.is_known = bool(stack) and _located(stack[-1]) is not None
        self.leaves_source = False  # It is returned to code that is not read.
        self.nodes: dict[ast.AST, _File] = {}
        self._pending = self._calls[-1:] if self.is_known else []
        while self._pending:
            file, node = self._pending.pop()
            if node not in self.nodes:
                self.nodes[node] = file
                self._pending += self._next_after(file, node)

    def _next_after(self, file: _File, node: ast.AST) -> Iterator[tuple[_File, ast.AST]]:
        parent = file.parents.get(node)
        if isinstance(parent, ast.keyword):
            node, parent = parent, file.parents[parent]
        if isinstance(parent, ast.Call):
            name = _name_of(parent.func)
            if node is not parent.func:
                yield from self._into_callee(parent, node)
                if name in _STORING and isinstance(parent.func, ast.Attribute):
                    yield from self._readers(file, parent.func.value)
            if self._through_calls and name != "len":
                yield file, parent
        elif isinstance(parent, ast.Return | ast.Yield):
            yield from self._callers(file, file.function_around(parent))
        elif isinstance(parent, ast.Assign) and node is parent.value:
            for target in parent.targets:
                yield from self._readers(file, target)
        elif (assigned := getattr(parent, "target", node)) is not node:  # As in `for` and `+=`.
            yield from self._readers(file, assigned)
        is_part = isinstance(parent, ast.expr) and not isinstance(parent, ast.Call)
        if parent and is_part and getattr(parent, "attr", "") not in _NOT_THE_VALUE:
            yield file, parent

    def _readers(self, file: _File, target: ast.AST) -> Iterator[tuple[_File, ast.AST]]:
        if isinstance(target, ast.Subscript | ast.Starred):
            yield from self._readers(file, target.value)
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                yield from self._readers(file, element)
        elif isinstance(target, ast.Attribute):
            yield from ((f, each) for f in self._files for each in f.reads["." + target.attr])
        elif isinstance(target, ast.Name | ast.arg):
            name = target.id if isinstance(target, ast.Name) else target.arg
            scope = file.scope_of(name, target)
            yield from ((file, n) for n in file.reads[name] if file.scope_of(name, n) is scope)

    def _into_callee(self, call: ast.Call, argument: ast.AST) -> Iterator[tuple[_File, ast.AST]]:
        for file in self._files:
            name = _name_of(call.func)
            # What is called by a variable's name may be any callable object.
            for function in file.functions[name] or file.functions["__call__"]:
                parameters = [*function.args.posonlyargs, *function.args.args]
                if parameters and parameters[0].arg in ("self", "cls"):
                    del parameters[0]
                if argument in call.args:
                    parameters = parameters[call.args.index(argument) :][:1]
                elif keyword := getattr(argument, "arg", None):
                    everyone = [*parameters, *function.args.kwonlyargs]
                    parameters = [each for each in everyone if each.arg == keyword]
                for parameter in parameters:
                    yield from self._readers(file, parameter)

    def _callers(self, file: _File, function: _Function | None) -> list[tuple[_File, ast.AST]]:
        name = function.name if function else ""
        is_method = function is not None and isinstance(file.parents[function], ast.ClassDef)
        reads = [(f, each) for f in self._files for each in f.reads[name]]
        # Another file may call a plain function as an attribute of its module.
        owners = self._files if is_method else self._files - {file}
        reads += [(f, each) for f in owners for each in f.reads["." + name]]
        named = [(f, f.parents[each]) for f, each in reads if isinstance(f.parents[each], ast.Call)]
        running = [
            caller
            for caller, (_, node) in zip(self._calls, self._calls[1:], strict=False)
            if node in file.parents and file.function_around(node) is function
        ]
        self.leaves_source |= not named
        return named + running

    def calls(self) -> Iterator[tuple[ast.Call, bool]]:
        """Each call that may get the value, and whether it is a call of the value's own method."""
        for node, file in self.nodes.items():
            call = file.parents.get(node)
            call = file.parents[call] if isinstance(call, ast.keyword) else call
            if isinstance(call, ast.Call):
                yield call, node is call.func

    def can_read(self, call: ast.Call) -> bool:
        return any(file.functions[_name_of(call.func)] for file in self._files)


def may_reach(source: Sequence[Position], user: Sequence[Position]) -> bool:
    """Whether a value may be among those that the innermost line of ``user`` computes with."""
    found = _located(user[-1]) if user else None
    spread = _Spread([*user, *source] if source else [])
    return found is not None and any(node in spread.nodes for node in ast.walk(found[1]))


def _compares_with_itself(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and ast.dump(node.left) == ast.dump(node.comparators[0])


def _is_mask(file: _File, index: ast.AST) -> bool:
    if isinstance(index, ast.Name):  # Its assignments tell.
        statements = (file.parents[each] for each in file.reads[index.id])
        values = (each.value for each in statements if isinstance(each, ast.Assign))
        return any(not isinstance(each, ast.Name) and _is_mask(file, each) for each in values)
    parts = ast.walk(index)
    return any(isinstance(each, ast.Compare | ast.Invert) for each in parts)


def _is_masked(file: _File, node: ast.AST) -> bool:
    parent = file.parents.get(node)
    return (
        isinstance(parent, ast.Subscript) and node is parent.value and _is_mask(file, parent.slice)
    )


def _tests_for_nan(call: ast.Call) -> bool:
    names = map(_name_of, (call.func, *call.args))  # `filter` takes its test as an argument.
    return any(name in _NAN_TESTS or name.startswith("nan") for name in names)


def may_be_tested_for_nan(source: Sequence[Position]) -> bool:
    spread = _Spread(source)
    return (
        not spread.is_known
        or any(_tests_for_nan(call) for call, _ in spread.calls())
        or any(map(_compares_with_itself, spread.nodes))
        or any(_is_masked(file, node) for node, file in spread.nodes.items())
    )


def may_be_stepped(source: Sequence[Position]) -> bool:
    """Whether the scheduler that a line has built is stepped, or goes to code that is not read."""
    spread = _Spread(source, through_calls=False)
    if not spread.is_known or spread.leaves_source or not source[-1].is_users:
        return True
    return any(
        _name_of(call.func) == "step" if is_own_method else not spread.can_read(call)
        for call, is_own_method in spread.calls()
    )
