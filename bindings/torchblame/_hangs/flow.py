"""The ways that lead through the statements of one function."""

import ast
from collections.abc import Container, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from torchblame._introspect.syntax import Function, name_in

ENTRY, EXIT = 0, 1
Loop = ast.For | ast.AsyncFor | ast.While
_EXITS = ("exit", "_exit", "quit")


class Fork(NamedTuple):
    """A statement that has two ways on, each of which begins with a node of its own."""

    kind: str
    statement: ast.stmt
    shown: ast.expr | ast.stmt | ast.ExceptHandler | ast.pattern
    node: int
    taken: int
    passed: int
    inside: Sequence[ast.stmt | ast.ExceptHandler]  # The way that is taken begins with these.


class _Targets(NamedTuple):
    of_continue: int = EXIT
    of_break: int = EXIT
    of_raise: int | None = None


def holds(node: ast.stmt | ast.ExceptHandler, line: int, column: int) -> bool:
    if column < 0:
        return node.lineno <= line <= (node.end_lineno or 0)
    end = node.end_lineno or 0, node.end_col_offset or 0
    return (node.lineno, node.col_offset) <= (line, column) < end


def reach(starts: Iterable[int], onward: list[list[int]], barred: Container[int]) -> set[int]:
    """The nodes that follow ``starts``. A barred one is reached, but not passed."""
    found: set[int] = set()
    pending = [each for start in starts for each in onward[start]]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [] if node in barred else onward[node]
    return found


def _ends_process(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(call, ast.Call) and name_in(call.func) in _EXITS


def _yields(statement: ast.stmt) -> bool:
    return not isinstance(statement, Function | ast.ClassDef) and any(
        isinstance(each, ast.Yield | ast.YieldFrom) for each in ast.walk(statement)
    )


class Flow:
    def __init__(self, body: list[ast.stmt]) -> None:
        self.successors: list[list[int]] = [[], []]
        # These leave out the exceptions from within a block, and let every loop end.
        self._plain: list[list[int]] = [[], []]
        self.forks: list[Fork] = []
        self.nodes_of: dict[ast.stmt, list[int]] = {}  # The ops of a statement run at these.
        self._link(ENTRY, self._block(body, EXIT, _Targets()))

    def statement_at(self, line: int, column: int) -> ast.stmt | None:
        around = [each for each in self.nodes_of if holds(each, line, column)]
        return max(around, key=lambda each: (each.lineno, each.col_offset), default=None)

    def governors(self, node: int) -> list[Fork]:
        """The forks that decide whether a node is reached, or whether another of them is."""
        found: list[Fork] = []
        pending = [node]
        while pending:
            bit = 1 << pending.pop()
            for fork in self.forks:
                ways = [self._sure_after[each] & bit for each in self._plain[fork.node]]
                if fork not in found and any(ways) and not all(ways):
                    found.append(fork)
                    pending.append(fork.node)
        return found

    @cached_property
    def _sure_after(self) -> list[int]:
        """For each node there is a bit for each that lies on all ways from it to the end."""
        sure = [-1] * len(self._plain)
        sure[EXIT] = 1 << EXIT
        has_changed = True
        while has_changed:
            has_changed = False
            for node, onward in enumerate(self._plain):
                shared = -1
                for each in onward:
                    shared &= sure[each]
                if onward and sure[node] != shared | (1 << node):
                    sure[node], has_changed = shared | (1 << node), True
        return sure

    def _link(self, node: int, *onward: int) -> None:
        self.successors[node] += onward
        self._plain[node] += onward

    def _node(self, *onward: int, of: ast.stmt | None = None, raises_to: int | None = None) -> int:
        node = len(self.successors)
        self.successors.append([] if raises_to is None else [raises_to])
        self._plain.append([])
        self._link(node, *onward)
        if of is not None:
            self.nodes_of.setdefault(of, []).append(node)
        return node

    def _block(self, body: Sequence[ast.stmt], after: int, targets: _Targets) -> int:
        for statement in reversed(body):
            after = self._statement(statement, after, targets)
        return after

    def _statement(self, each: ast.stmt, after: int, targets: _Targets) -> int:
        if isinstance(each, ast.If):
            otherwise = self._block(each.orelse, after, targets)
            return self._branch(each, each.test, each.body, after, otherwise, targets)
        if isinstance(each, ast.Match):
            otherwise = after
            for case in reversed(each.cases):
                otherwise = self._branch(each, case.pattern, case.body, after, otherwise, targets)
            return otherwise
        if isinstance(each, Loop):
            return self._loop(each, after, targets)
        if isinstance(each, ast.Try | ast.TryStar):
            return self._try(each, after, targets)
        if isinstance(each, ast.With | ast.AsyncWith):
            body = self._block(each.body, self._node(after, of=each), targets)
            return self._node(body, of=each, raises_to=targets.of_raise)
        return self._simple(each, after, targets)

    def _simple(self, each: ast.stmt, after: int, targets: _Targets) -> int:
        onward = [after]
        if isinstance(each, ast.Return) or _ends_process(each):
            onward = [EXIT]
        elif isinstance(each, ast.Continue | ast.Break):
            onward = [targets.of_break if isinstance(each, ast.Break) else targets.of_continue]
        elif isinstance(each, ast.Raise):  # Whoever catches it further out is then what governs.
            onward = [] if targets.of_raise is None else [targets.of_raise]
        node = self._node(*onward, of=each, raises_to=targets.of_raise)
        if _yields(each):
            self.successors[node].append(EXIT)
            self.successors[ENTRY].append(after)
        return node

    def _branch(
        self,
        each: ast.stmt,
        test: ast.expr | ast.pattern,
        body: list[ast.stmt],
        after: int,
        otherwise: int,
        targets: _Targets,
    ) -> int:
        taken, passed = self._node(self._block(body, after, targets)), self._node(otherwise)
        node = self._node(taken, passed, of=each, raises_to=targets.of_raise)
        self.forks.append(Fork("branch", each, test, node, taken, passed, body))
        return node

    def _loop(self, each: Loop, after: int, targets: _Targets) -> int:
        head = self._node(of=each, raises_to=targets.of_raise)
        inner = targets._replace(of_continue=head, of_break=after)
        taken = self._node(self._block(each.body, head, inner))
        passed = self._node(self._block(each.orelse, after, targets))
        self._link(head, taken, passed)
        shown = each.test if isinstance(each, ast.While) else each.iter
        if isinstance(each, ast.While) and isinstance(shown, ast.Constant):
            self.successors[head].remove(passed)
        self.forks.append(Fork("loop", each, shown, head, taken, passed, each.body))
        return head

    def _try(self, each: ast.Try | ast.TryStar, after: int, targets: _Targets) -> int:
        last = self._block(each.finalbody, after, targets)
        handlers = [self._block(handler.body, last, targets) for handler in each.handlers]
        raised = self._node(*(handlers or [last]), of=each, raises_to=targets.of_raise)
        body = self._block(
            each.body, self._block(each.orelse, last, targets), targets._replace(of_raise=raised)
        )
        passed = self._node(body)
        node = self._node(raised, passed)
        shown = each.handlers[0] if len(each.handlers) == 1 else each
        self.forks.append(Fork("handler", each, shown, node, raised, passed, each.handlers))
        return node
