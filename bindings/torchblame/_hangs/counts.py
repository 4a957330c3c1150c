"""Works out from two ranks' edges how often each has gone either way at each fork.

An edge can only have taken a way on which no statement would have run an op. Where several such
ways exist, a count is known only within bounds.
"""

import ast
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

from torchblame._hangs.account import BATCH, Account, Stack
from torchblame._hangs.crossings import Crossing, Scope, crossings_of, scope_of
from torchblame._hangs.flow import ENTRY, EXIT, Flow, Fork, holds, reach
from torchblame._introspect.syntax import name_in, parsed

_ONE_FOR_ONE = ("enumerate", "tqdm", "iter")


class Count(NamedTuple):
    least: int = 0
    most: float = 0


class _Step(NamedTuple):
    source: tuple[int, ...]
    target: tuple[int, ...]
    times: int
    is_sure: bool = True  # If not, the statement may only have gone on.

    @property
    def is_inner(self) -> bool:
        return self.source != (ENTRY,) and self.target != (EXIT,)


def _flow_of(stack: Stack) -> Flow | None:
    frame = stack[0]
    if (source := parsed(frame.file)) is None:
        return None
    if frame.function == "<module>":
        return Flow(source.tree.body)
    named = source.functions.get(frame.function.rpartition(".")[2], [])
    around = [each for each in named if holds(each, frame.line, -1)]
    return Flow(around[-1].body) if around else None


def _takes_one_batch_each_round(loop: ast.stmt) -> bool:
    source = loop.iter if isinstance(loop, ast.For) else None
    while isinstance(source, ast.Call) and source.args and name_in(source.func) in _ONE_FOR_ONE:
        source = source.args[0]
    return isinstance(source, ast.Name | ast.Attribute | ast.Subscript)


def _calls_once(statement: ast.stmt, function: str) -> bool:
    parts = list(ast.walk(statement))
    names = [name_in(each.func) for each in parts if isinstance(each, ast.Call)]
    has_loop = any(isinstance(each, ast.comprehension) for each in parts)
    return names.count(function.rpartition(".")[2]) == 1 and not has_loop


def _is_batch(stack: Stack) -> bool:
    """Other packages that hand batches on may fetch ahead."""
    return stack[-1].function == BATCH and all("/tqdm/" in each.file for each in stack[1:-1])


class Function:
    """One function in one scope, with what both ranks have shown of it."""

    def __init__(
        self,
        flow: Flow,
        crossings: Sequence[list[Crossing]],
        callee_of: Callable[[Stack], "Function | None"],
    ) -> None:
        self.flow, self._callee_of = flow, callee_of
        self._onward = [list(each) for each in flow.successors]
        ends = {each.source for own in crossings for each in own}
        ends |= {each.target for own in crossings for each in own if each.is_to_op}
        self._stacks: dict[ast.stmt, list[Stack]] = defaultdict(list)
        for stack in sorted(filter(None, ends), key=len):
            if statement := self.statement_of(stack):
                self._stacks[statement].append(stack)
        self._rounds = self._rounds_with_batches(crossings)
        self._seen = set(self._rounds.values())  # No way passes one of these without an op.
        for statement, stacks in self._stacks.items():
            is_simple = not isinstance(statement, ast.For | ast.With | ast.Try | ast.Match)
            if is_simple and any(map(self._runs_op, stacks)):
                self._seen.update(flow.nodes_of[statement])
        self._steps = [list(filter(None, map(self._step_of, own))) for own in crossings]
        for step in (each for own in self._steps for each in own if each.is_inner):
            if step.source != step.target and not self._is_possible(step):
                self._make_possible(step)

    def statement_of(self, stack: Stack) -> ast.stmt | None:
        return self.flow.statement_at(stack[0].line, stack[0].column)

    def has_ops(self, statement: ast.stmt) -> bool:
        return statement in self._stacks

    @property
    def always_runs_op(self) -> bool:
        return EXIT not in reach([ENTRY], self._onward, self._seen)

    def ways(self, rank: int, fork: Fork) -> tuple[Count, Count]:
        """How often the first or the second rank has taken a fork, and has passed it."""
        return self._counts[rank][fork.taken], self._counts[rank][fork.passed]

    def last_op_before(self, crossings: list[Crossing], node: int) -> Stack:
        """The start of an edge that must have gone through a node."""
        for crossing in crossings:
            step = self._step_of(crossing)
            if (
                step
                and step.is_sure
                and node in self._between(step)
                and not self._is_possible(step, node)
            ):
                return crossing.source
        return ()

    def _runs_op(self, stack: Stack) -> bool:
        if len(stack) == 1 or stack[1].function == BATCH:
            return True
        callee = self._callee_of(stack)
        return callee is not None and callee.always_runs_op

    def takes_new_call(self, crossing: Crossing) -> bool:
        step = self._step_of(crossing)
        if step is None or not step.is_sure:
            return False
        return reach(step.source, self.flow.successors, self._seen).isdisjoint(step.target)

    def _is_anew(self, crossing: Crossing) -> bool:
        """True if the statement that holds both ends of an edge has surely begun anew."""
        source, target, statement = (
            crossing.source,
            crossing.target,
            self.statement_of(crossing.source),
        )
        if len(source) == 1:
            return isinstance(statement, ast.If | ast.While)
        if statement is None or len(target) == 1 or source[1][:2] != target[1][:2]:
            return False
        callee = _calls_once(statement, source[1].function) and self._callee_of(source)
        return bool(
            callee
            and callee.takes_new_call(crossing._replace(source=source[1:], target=target[1:]))
        )

    def _rounds_with_batches(self, crossings: Sequence[list[Crossing]]) -> dict[ast.stmt, int]:
        """A loop over a loader shows each round, even one that runs no op."""
        batches: Counter[ast.stmt | None] = Counter()
        onward: Counter[ast.stmt | None] = Counter()
        for each in (each for own in crossings for each in own):
            if each.source and _is_batch(each.source):
                loop = self.statement_of(each.source)
                batches[loop] += each.times
                onward[loop] += each.times * bool(
                    each.target and self.statement_of(each.target) != loop
                )
        # What looks like one loader may be several that are zipped.
        return {
            fork.statement: fork.taken
            for fork in self.flow.forks
            if 2 * onward[fork.statement] > batches[fork.statement] + 1
            and _takes_one_batch_each_round(fork.statement)
        }

    def _nodes_of(self, stack: Stack, outside: int) -> tuple[int, ...]:
        if not stack or (statement := self.statement_of(stack)) is None:
            return (outside,)
        if statement in self._rounds and _is_batch(stack):
            return (self._rounds[statement],)
        return tuple(self.flow.nodes_of[statement])

    def _step_of(self, crossing: Crossing) -> _Step | None:
        source, target = (
            self._nodes_of(crossing.source, ENTRY),
            self._nodes_of(crossing.target, EXIT),
        )
        if source != target:
            return _Step(source, target, crossing.times)
        if not crossing.may_be_anew:
            return None
        is_sure = crossing.goes_back and (
            source[0] in self._rounds.values() or self._is_anew(crossing)
        )
        return _Step(source, target, crossing.times, is_sure)

    def _is_possible(self, step: _Step, without: int = -1) -> bool:
        return not reach(step.source, self._onward, self._seen | {without}).isdisjoint(step.target)

    def _make_possible(self, step: _Step) -> None:
        """The function has been called anew, or some statement runs an op only at times."""
        queue = [(0, node, ()) for each in step.source for node in self._onward[each]]
        pending: list[tuple[int, int, tuple[int, ...]]] = [*queue]
        visited = set()
        while pending:
            cost, node, passed = heapq.heappop(pending)
            if node in step.target:
                self._seen.difference_update(passed)
                if EXIT in passed:
                    self._onward[EXIT] = [ENTRY]
                return
            if node not in visited:
                visited.add(node)
                cost += 1 if node == EXIT else 2 * (node in self._seen)
                for each in [ENTRY] if node == EXIT else self._onward[node]:
                    heapq.heappush(pending, (cost, each, (*passed, node)))

    @cached_property
    def _backward(self) -> list[list[int]]:
        backward: list[list[int]] = [[] for _ in self._onward]
        for node, onward in enumerate(self._onward):
            for each in onward:
                backward[each].append(node)
        return backward

    def _between(self, step: _Step) -> set[int]:
        barred = self._seen if step.is_inner else self._seen | {ENTRY, EXIT}
        ahead = reach(step.source, self._onward, barred)
        return (ahead & reach(step.target, self._backward, barred)) - self._seen

    def _unseen_ways(self, steps: list[_Step]) -> set[int]:
        """A whole call that runs no op leaves no edge, however often it is made."""
        calls = [sum(each.times for each in own if each.source == (ENTRY,)) for own in self._steps]
        is_called_once = bool(steps) and max(calls) <= 1 and not self._onward[EXIT]
        return set() if is_called_once else self._between(_Step((ENTRY,), (EXIT,), 0))

    def _count(self, steps: list[_Step]) -> dict[int, Count]:
        ways = {node for fork in self.flow.forks for node in (fork.taken, fork.passed)}
        least, most = dict.fromkeys(ways, 0), dict.fromkeys(ways, 0.0)
        for step in steps:
            between = self._between(step)
            outside = set(range(len(self._onward))) - between
            for node in ways & between:
                is_forced = step.is_sure and not self._is_possible(step, without=node)
                least[node] += step.times if is_forced else 0
                most[node] += (
                    math.inf if node in reach([node], self._onward, outside) else step.times
                )
            for node in ways.intersection(step.target) - between:
                least[node] += step.times
                most[node] += step.times
        most |= dict.fromkeys(self._unseen_ways(steps), math.inf)
        return {node: Count(least[node], most[node]) for node in ways}

    @cached_property
    def _counts(self) -> list[dict[int, Count]]:
        return [self._count(steps) for steps in self._steps]


class Functions:
    """The functions through which either of two ranks has come."""

    def __init__(
        self, accounts: tuple[Account, Account], has_source: Callable[[str], bool]
    ) -> None:
        self.crossings = [crossings_of(each) for each in accounts]
        self._has_source = has_source
        self._known: dict[Scope, Function | None] = {}

    def at(self, stack: Stack, depth: int) -> Function | None:
        """The function that one frame of a stack runs, if its source is to be had."""
        scope = scope_of(stack, depth)
        if scope not in self._known:
            own = [each.get(scope, []) for each in self.crossings]
            # Nothing has been decided in a function within one line of which the whole job has run.
            has_edges = any(
                each.is_to_op and each.source[:1] != each.target[:1] for each in own[0] + own[1]
            )
            is_wanted = has_edges and self._has_source(stack[depth].file)
            flow = _flow_of(stack[depth:]) if is_wanted else None

            def callee_of(inner: Stack) -> Function | None:
                return self.at(stack[:depth] + inner, depth + 1)

            self._known[scope] = Function(flow, own, callee_of) if flow else None
        return self._known[scope]
