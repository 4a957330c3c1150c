"""Follows a value through the source by its names, once it has left torch and no op sees it.

The order of statements is not regarded, so an answer says only where the value may go.
"""

import ast
from collections.abc import Iterator, Sequence

from torchblame._introspect.syntax import Function, Position, SourceFile, name_in, parsed

STORING = {"append", "extend", "add", "insert", "update", "setdefault", "put", "appendleft"}
_NOT_THE_VALUE = {"shape", "dtype", "ndim", "device"}
_NAN_TESTS = {
    *("isnan", "isfinite", "isna", "isnull", "notna", "notnull", "dropna", "fillna"),
    *("masked_invalid", "fix_invalid", "fmax", "fmin", "where", "masked_array"),
}


def _located(at: Position) -> tuple[SourceFile, ast.AST] | None:
    file = parsed(at.file)
    node = file.node_at(at) if file else None
    return (file, node) if file and node else None


class Spread:
    """All that may hold the value which the innermost line of a stack has computed."""

    def __init__(self, stack: Sequence[Position], through_calls: bool = True) -> None:
        self._through_calls = through_calls  # What is computed from the value then counts as it.
        # The code of a package is read only where the value starts, as its files are long.
        near = [at for at in stack[:-1] if at.is_users] + list(stack[-1:])
        self._calls = [found for at in near if (found := _located(at))]
        self._files = {file for file, _ in self._calls}
        self.is_known = bool(stack) and _located(stack[-1]) is not None
        self.leaves_source = False  # It is returned to code that is not read.
        self.nodes: dict[ast.AST, SourceFile] = {}
        self._pending = self._calls[-1:] if self.is_known else []
        while self._pending:
            file, node = self._pending.pop()
            if node not in self.nodes:
                self.nodes[node] = file
                self._pending += self._next_after(file, node)

    def _next_after(self, file: SourceFile, node: ast.AST) -> Iterator[tuple[SourceFile, ast.AST]]:
        parent = file.parents.get(node)
        if isinstance(parent, ast.keyword):
            node, parent = parent, file.parents[parent]
        if isinstance(parent, ast.Call):
            name = name_in(parent.func)
            if node is not parent.func:
                yield from self._into_callee(parent, node)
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

    def _readers(self, file: SourceFile, target: ast.AST) -> Iterator[tuple[SourceFile, ast.AST]]:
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

    def _into_callee(
        self, call: ast.Call, argument: ast.AST
    ) -> Iterator[tuple[SourceFile, ast.AST]]:
        for file in self._files:
            name = name_in(call.func)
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

    def _callers(
        self, file: SourceFile, function: Function | None
    ) -> list[tuple[SourceFile, ast.AST]]:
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
        return any(file.functions[name_in(call.func)] for file in self._files)


def may_reach(source: Sequence[Position], user: Sequence[Position]) -> bool:
    """Whether a value may be among those that the innermost line of ``user`` computes with."""
    found = _located(user[-1]) if user else None
    spread = Spread([*user, *source] if source else [])
    return found is not None and any(node in spread.nodes for node in ast.walk(found[1]))


def _compares_with_itself(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) and ast.dump(node.left) == ast.dump(node.comparators[0])


def _is_mask(file: SourceFile, index: ast.AST) -> bool:
    if isinstance(index, ast.Name):  # Its assignments tell.
        statements = (file.parents[each] for each in file.reads[index.id])
        values = (each.value for each in statements if isinstance(each, ast.Assign))
        return any(not isinstance(each, ast.Name) and _is_mask(file, each) for each in values)
    parts = ast.walk(index)
    return any(isinstance(each, ast.Compare | ast.Invert) for each in parts)


def _is_masked(file: SourceFile, node: ast.AST) -> bool:
    parent = file.parents.get(node)
    return (
        isinstance(parent, ast.Subscript) and node is parent.value and _is_mask(file, parent.slice)
    )


def _tests_for_nan(call: ast.Call) -> bool:
    names = map(name_in, (call.func, *call.args))  # `filter` takes its test as an argument.
    return any(name in _NAN_TESTS or name.startswith("nan") for name in names)


def may_be_tested_for_nan(source: Sequence[Position]) -> bool:
    spread = Spread(source)
    return (
        not spread.is_known
        or any(_tests_for_nan(call) for call, _ in spread.calls())
        or any(map(_compares_with_itself, spread.nodes))
        or any(_is_masked(file, node) for node, file in spread.nodes.items())
    )


def may_be_stepped(source: Sequence[Position]) -> bool:
    """Whether the scheduler that a line has built is stepped, or goes to code that is not read."""
    spread = Spread(source, through_calls=False)
    if not spread.is_known or spread.leaves_source or not source[-1].is_users:
        return True
    return any(
        name_in(call.func) == "step" if is_own_method else not spread.can_read(call)
        for call, is_own_method in spread.calls()
    )
