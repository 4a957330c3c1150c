"""The syntax tree of a source file, indexed by names and lines."""

import ast
import functools
import linecache
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchblame._util.quiet import without_warnings

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Position(NamedTuple):
    file: str
    line: int  # It is 0 if the file no longer holds the code.
    column: int | None
    end_column: int | None
    is_users: bool
    names_a_test: bool  # Its function uses `isnan` or one of its kin somewhere.


class SourceFile:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self.parents: dict[ast.AST, ast.AST] = {}
        self.reads: dict[str, list[ast.AST]] = defaultdict(list)  # An attribute has a leading dot.
        self.functions: dict[str, list[Function]] = defaultdict(list)
        self.lines: dict[int, list[ast.expr | ast.stmt]] = defaultdict(list)
        self.imports: list[ast.Import | ast.ImportFrom] = []
        self._locals: dict[Function, set[str]] = {}
        self._reads_by_scope: dict[str, dict[Function | None, list[ast.AST]]] = {}
        for node in ast.walk(tree):
            self.parents.update(dict.fromkeys(ast.iter_child_nodes(node), node))
            if isinstance(node, ast.Name):
                self.reads[node.id].append(node)
            elif isinstance(node, ast.Attribute):
                self.reads["." + node.attr].append(node)
            elif isinstance(node, Function):
                self.functions[node.name].append(node)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                self.imports.append(node)
            if isinstance(node, ast.expr | ast.stmt):
                self.lines[node.lineno].append(node)
            # Python places a call of a method on the line of the method's name.
            if isinstance(node, ast.Call) and node.func.end_lineno not in (None, node.lineno):
                self.lines[node.func.end_lineno or 0].append(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that enclose one, innermost first."""
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_around(self, node: ast.AST) -> Function | None:
        return next((each for each in self.around(node) if isinstance(each, Function)), None)

    def scope_of(self, name: str, node: ast.AST) -> Function | None:
        """The function whose variable a name at ``node`` is, or None for a global."""
        function = self.function_around(node)
        while function and name not in self._locals_of(function):
            function = self.function_around(function)
        return function

    def reads_in(self, scope: Function | None, name: str) -> list[ast.AST]:
        """The uses of one variable, whose scope `scope_of` has given."""
        if name not in self._reads_by_scope:
            by_scope = defaultdict(list)
            for node in self.reads[name]:
                by_scope[self.scope_of(name, node)].append(node)
            self._reads_by_scope[name] = by_scope
        return self._reads_by_scope[name][scope]

    def _locals_of(self, function: Function) -> set[str]:
        if function not in self._locals:
            self._locals[function] = _names_bound_in(function)
        return self._locals[function]

    def node_at(self, at: Position) -> ast.AST | None:
        nodes = self.lines[at.line]
        ending = [each for each in nodes if each.end_col_offset == at.end_column]
        exact = [each for each in ending or nodes if each.col_offset == at.column]
        calls = [each for each in ending or nodes if isinstance(each, ast.Call)]
        expressions = [each for each in exact if isinstance(each, ast.expr)]
        return next(iter(expressions or exact or calls), None)


def _names_bound_in(function: Function) -> set[str]:
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    shared = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    return (stored | {n.arg for n in nodes if isinstance(n, ast.arg)}) - shared


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> SourceFile | None:
    try:
        with without_warnings():
            return SourceFile(ast.parse(source))
    except (SyntaxError, ValueError, RecursionError):
        return None


def parsed(path: str) -> SourceFile | None:
    return _parsed("".join(linecache.getlines(path)))


def name_in(node: ast.AST) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")
