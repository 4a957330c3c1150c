"""Follows a value through the source by its names, once it has left torch and no op sees it.

The order of statements is not regarded, so an answer says only where the value may go.
"""

import ast
import os
import sys
from collections.abc import Hashable, Iterator, Sequence

from torchblame._introspect.syntax import Function, Position, SourceFile, name_in, parsed

STORING = {"append", "extend", "add", "insert", "update", "setdefault", "put", "appendleft"}
_NOT_THE_VALUE = {"shape", "size", "numel", "dim", "dtype", "ndim", "device", "requires_grad"}
_INSTALLED = ("/site-packages/", "/dist-packages/", os.path.dirname(os.__file__) + os.sep)
_MAX_IMPORTED_FILES = 4

_Node = tuple[SourceFile, ast.AST]


def _located(at: Position) -> _Node | None:
    file = parsed(at.file)
    node = file.node_at(at) if file else None
    return (file, node) if file and node else None


def _imported_function(file: SourceFile, call: ast.Call) -> tuple[SourceFile, str] | None:
    """The file and the name of a function that the program imports from a module of its own."""
    called, wanted = name_in(call.func), ast.unparse(call.func)
    for statement in file.imports:
        prefix = f"{statement.module}." if getattr(statement, "module", None) else ""  # type: ignore[union-attr]
        for alias in statement.names:
            bound = alias.asname or alias.name
            if wanted not in (bound, f"{bound}.{called}") and alias.name != "*":
                continue
            full = prefix + (called if alias.name == "*" else alias.name + wanted[len(bound) :])
            module, _, name = full.rpartition(".")
            # A relative import gives only the end of a module's name.
            is_relative = getattr(statement, "level", 0) > 0
            names = (
                [each for each in list(sys.modules) if each.endswith("." + module)]
                if is_relative
                else [module]
            )
            for each in names:
                function = getattr(sys.modules.get(each), "__dict__", {}).get(name)
                code = function.__code__ if type(function) is type(_located) else None
                if code is None or any(part in code.co_filename for part in _INSTALLED):
                    continue
                if home := parsed(code.co_filename):
                    return home, code.co_name
    return None


class Spread:
    """All that may hold the value which the innermost line of a stack has computed."""

    def __init__(self, stack: Sequence[Position], through_calls: bool = True) -> None:
        self._through_calls = through_calls  # What is computed from the value then counts as it.
        # The code of a package is read only where the value starts, as its files are long.
        near = [at for at in stack[:-1] if at.is_users] + list(stack[-1:])
        self._calls = [found for at in near if (found := _located(at))]
        self._files = {file for file, _ in self._calls}
        self._imported: set[SourceFile] = set()
        self.is_known = bool(stack) and _located(stack[-1]) is not None
        self.leaves_source = False  # It is returned to code that is not read.
        self.nodes: dict[ast.AST, SourceFile] = {}
        self._followed: set[Hashable] = set()
        self._pending = self._calls[-1:] if self.is_known else []
        while self._pending:
            file, node = self._pending.pop()
            if node not in self.nodes:
                self.nodes[node] = file
                self._pending += self._next_after(file, node)

    def _is_new(self, *way: Hashable) -> bool:
        """Each variable and each function is followed once, however many lines lead to it."""
        is_new = way not in self._followed
        self._followed.add(way)
        return is_new

    def _next_after(self, file: SourceFile, node: ast.AST) -> Iterator[_Node]:
        parent = file.parents.get(node)
        if isinstance(parent, ast.keyword):
            node, parent = parent, file.parents[parent]
        if isinstance(parent, ast.Call):
            name = name_in(parent.func)
            if node is not parent.func:
                yield from self._into_callee(file, parent, node)
                if name in STORING and isinstance(parent.func, ast.Attribute):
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

    def _readers(self, file: SourceFile, target: ast.AST) -> Iterator[_Node]:
        if isinstance(target, ast.Subscript | ast.Starred):
            yield from self._readers(file, target.value)
        elif isinstance(target, ast.Tuple | ast.List):
            for element in target.elts:
                yield from self._readers(file, element)
        elif isinstance(target, ast.Attribute):
            for each in self._files | {file}:
                if self._is_new(each, "." + target.attr):
                    yield from ((each, node) for node in each.reads["." + target.attr])
        elif isinstance(target, ast.Name | ast.arg):
            name = target.id if isinstance(target, ast.Name) else target.arg
            scope = file.scope_of(name, target)
            if self._is_new(file, scope, name):
                yield from ((file, node) for node in file.reads_in(scope, name))

    def _callees(self, file: SourceFile, call: ast.Call) -> list[tuple[SourceFile, str]]:
        name = name_in(call.func)
        imported = _imported_function(file, call)
        if imported and len(self._imported | {imported[0]}) <= _MAX_IMPORTED_FILES:
            self._imported.add(imported[0])
            return [imported]
        # What is called by a variable's name may be any callable object.
        return [
            (each, name if each.functions[name] else "__call__") for each in self._files | {file}
        ]

    def _into_callee(self, file: SourceFile, call: ast.Call, argument: ast.AST) -> Iterator[_Node]:
        place = (
            call.args.index(argument) if argument in call.args else getattr(argument, "arg", None)
        )
        if not self._is_new(file, name_in(call.func), isinstance(call.func, ast.Name), place):
            return
        for home, name in self._callees(file, call):
            for function in home.functions[name] if self._is_new(home, name, place) else ():
                parameters = [*function.args.posonlyargs, *function.args.args]
                if parameters and parameters[0].arg in ("self", "cls"):
                    del parameters[0]
                if isinstance(place, int):
                    parameters = parameters[place : place + 1]
                elif place:
                    everyone = [*parameters, *function.args.kwonlyargs]
                    parameters = [each for each in everyone if each.arg == place]
                # Any other argument ends in `*args` or `**kwargs`.
                rest = filter(None, (function.args.vararg, function.args.kwarg))
                for parameter in parameters or rest:
                    yield from self._readers(home, parameter)

    def _callers(self, file: SourceFile, function: Function | None) -> list[_Node]:
        # The call that has led into an imported function already counts as the value.
        if file not in self._files or not self._is_new(file, function):
            return []
        running = [
            caller
            for caller, (_, node) in zip(self._calls, self._calls[1:], strict=False)
            if node in file.parents and file.function_around(node) is function
        ]
        name = function.name if function else ""
        is_method = function is not None and isinstance(file.parents[function], ast.ClassDef)
        if not self._is_new(file, "callers", name, is_method):
            return running
        reads = [(f, each) for f in self._files for each in f.reads[name]]
        # Another file may call a plain function as an attribute of its module.
        owners = self._files if is_method else self._files - {file}
        reads += [(f, each) for f in owners for each in f.reads["." + name]]
        named = [(f, f.parents[each]) for f, each in reads if isinstance(f.parents[each], ast.Call)]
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
        return any(file.functions[name_in(call.func)] for file in self._files)


def _parts_with_values(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression, other than those that only give it a shape or a device."""
    pending = [node]
    while pending:
        part = pending.pop()
        name = getattr(part, "attr", None) or getattr(part, "arg", None)
        if name not in _NOT_THE_VALUE and name_in(getattr(part, "func", node)) != "len":
            yield part
            pending += ast.iter_child_nodes(part)


def may_reach(source: Sequence[Position], user: Sequence[Position]) -> bool:
    """Whether a value may be among those that the innermost line of ``user`` computes with."""
    found = _located(user[-1]) if user else None
    spread = Spread([*user, *source] if source else [])
    return found is not None and any(part in spread.nodes for part in _parts_with_values(found[1]))


def may_be_stepped(source: Sequence[Position]) -> bool:
    """Whether the scheduler that a line has built is stepped, or goes to code that is not read."""
    spread = Spread(source, through_calls=False)
    if not spread.is_known or spread.leaves_source or not source[-1].is_users:
        return True
    return any(
        name_in(call.func) == "step" if is_own_method else not spread.can_read(call)
        for call, is_own_method in spread.calls()
    )
