"""Finds the branch, the handler or the loop at which two ranks have parted."""

import ast
import enum
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torchblame._hangs.account import UNUSED, Account, ChannelKey, Frame, Stack, lines_of
from torchblame._hangs.counts import Count, Function, Functions
from torchblame._hangs.crossings import Scope, scope_of
from torchblame._hangs.flow import Fork, holds
from torchblame._hangs.job import Job
from torchblame._introspect.syntax import name_in

_OF_RANK = re.compile(r"rank|master|main_process|is_main|global_zero|chief|leader", re.IGNORECASE)


class Proof(enum.IntEnum):
    NONE = 0  # Both ranks may have decided alike, and one is only further on.
    POSSIBLE = 1
    SEEN = 2  # What was seen differs, but more may have gone unseen.
    PROVEN = 3


@dataclass
class Calls:
    """One line's calls of one op. Each list has an entry for either rank."""

    stack: Stack
    op: str
    calls: list[int] = field(default_factory=lambda: [0, 0])
    before: list[int] = field(default_factory=lambda: [0, 0])  # These came before the split.
    at_split: list[int] = field(default_factory=lambda: [0, 0])
    is_meant: bool = False  # One rank has it to itself, and has met the other's own line with it.

    @property
    def surplus(self) -> int:
        return self.before[0] - self.before[1]


class Taken(NamedTuple):
    account: Account
    times: Count
    passes: Count


@dataclass(eq=False)
class Parting:
    """A fork that governs a call which the ranks have not made equally often."""

    fork: Fork
    stack: Stack  # This ends at the fork.
    function: Function
    more: Taken
    fewer: Taken
    proof: Proof
    pair: tuple[Account, Account]
    sites: list[tuple[Calls, bool]] = field(default_factory=list)  # It is true for one inside.
    governors: set["Parting"] = field(default_factory=set)
    last_op: Stack = ()  # This came before an exception.

    @property
    def runs_op(self) -> bool:
        return self.function.has_ops(self.fork.statement)

    @property
    def is_indirect(self) -> bool:
        """True if it governs no call itself, but only a request to a package that makes calls."""
        return not any(site.op for site, _ in self.sites)

    @property
    def unequal_calls(self) -> Calls | None:
        """A line that it governs, whose calls have gone on to pair up with those of other lines."""
        return next((site for site, _ in self.sites if site.surplus and not site.is_meant), None)

    @property
    def is_balanced(self) -> bool:
        """True if each way has calls of its own, which have paired up with those of the other."""
        if self.is_indirect:
            return False
        if self.fewer.times.least == 0 < self.more.times.least and all(
            each.is_meant for each, _ in self.sites
        ):
            return True
        for with_split in (0, 1):
            surplus = {True: Counter[str](), False: Counter[str]()}
            for site, is_inside in self.sites:
                at_split = with_split * (site.at_split[0] - site.at_split[1])
                surplus[is_inside][site.op] += site.surplus + at_split
            inside, outside = surplus[True], surplus[False]
            if any(inside.values()) and all(
                inside[op] == -outside[op] for op in {*inside, *outside}
            ):
                return self.fork.kind != "loop"
        return False


def _sites_of(pair: tuple[Account, Account], key: ChannelKey, number: int) -> list[Calls]:
    sites: dict[object, Calls] = {}

    def site_at(stack: Stack, op: str) -> Calls:
        return sites.setdefault((lines_of(stack), op), Calls(stack, op))

    for side, account in enumerate(pair):
        for each in (each for each in account.sites if each.channel == key):
            site = site_at(account.stack(each.line), each.op)
            site.calls[side] += each.calls
            site.before[side] += each.calls
        for later, call in enumerate(account.channels.get(key, UNUSED).since(number)):
            site = site_at(account.stack(call.line), call.op)
            site.before[side] -= 1
            site.at_split[side] += later == 0
    return list(sites.values())


def _suspects(sites: list[Calls]) -> list[Calls]:
    """Ranks may meet on purpose from lines that each has to itself."""
    private = [each for each in sites if 0 in each.calls and each.surplus]
    surplus = Counter[str]()
    for site in private:
        surplus[site.op] += site.surplus
    for site in private:
        site.is_meant = surplus[site.op] == 0
    return [each for each in sites if any(each.at_split) or (each.surplus and not each.is_meant)]


def _proof(one: Taken, other: Taken, is_handler: bool) -> Proof:
    """Had both decided alike, the one that took it more often would not have passed it less."""
    if one.times.least > other.times.most and (is_handler or other.passes.least > one.passes.most):
        return Proof.PROVEN
    if one.times.least > other.times.least and (
        is_handler or other.passes.least > one.passes.least
    ):
        return Proof.SEEN
    may_differ = one.times.most > other.times.least
    return Proof(may_differ and (is_handler or other.passes.most > one.passes.least))


def _is_same_for_all(fork: Fork) -> bool:
    """True for a loop whose length is written in its own line."""
    parts = (each for each in ast.walk(fork.shown) if isinstance(each, ast.Name))
    return fork.kind == "loop" and all(each.id in ("range", "enumerate") for each in parts)


def _frame_at(fork: Fork, running: Frame) -> Frame:
    shown = fork.shown
    is_one_line = shown.end_lineno == shown.lineno and not isinstance(shown, ast.ExceptHandler)
    end = shown.end_col_offset if is_one_line else None
    return running._replace(line=shown.lineno, column=shown.col_offset, end_column=end or -1)


class _Search:
    def __init__(self, job: Job, pair: tuple[Account, Account]) -> None:
        self._pair, self._functions = pair, Functions(pair, job.has_source)
        self._is_complete = not any(each.has_lost_edges for each in pair)
        self.found: dict[tuple[Scope, int], Parting] = {}

    def add_governors_of(self, site: Calls) -> None:
        outer: set[Parting] = set()
        for depth, frame in enumerate(site.stack):
            function = self._functions.at(site.stack, depth)
            statement = function and function.statement_of(site.stack[depth:])
            if not function or not statement:
                continue
            stack, flow = site.stack[: depth + 1], function.flow
            own = [
                self._parting(stack, function, each)
                for each in flow.governors(flow.nodes_of[statement][0])
            ]
            for parting in own:
                is_inside = any(
                    holds(each, frame.line, frame.column) for each in parting.fork.inside
                )
                parting.sites.append((site, is_inside))
                inner = flow.governors(parting.fork.node)
                parting.governors |= outer | {each for each in own if each.fork in inner}
            outer.update(own)

    def _parting(self, stack: Stack, function: Function, fork: Fork) -> Parting:
        scope = scope_of(stack, len(stack) - 1)
        if (scope, fork.node) in self.found:
            return self.found[scope, fork.node]
        both = [self._taken(side, function, fork) for side in (0, 1)]
        is_handler = fork.kind == "handler"
        proof = max(_proof(both[0], both[1], is_handler), _proof(both[1], both[0], is_handler))
        side = int(both[1].times.least > both[0].times.least)
        place = (*stack[:-1], _frame_at(fork, stack[-1]))
        proof = Proof.NONE if _is_same_for_all(fork) else proof
        parting = Parting(fork, place, function, both[side], both[1 - side], proof, self._pair)
        if is_handler:
            crossings = self._functions.crossings[side].get(scope, [])
            last_op = function.last_op_before(crossings, fork.taken)
            parting.last_op = last_op and stack[:-1] + last_op
        return self.found.setdefault((scope, fork.node), parting)

    def _taken(self, side: int, function: Function, fork: Fork) -> Taken:
        counts = function.ways(side, fork)
        if not self._is_complete:
            counts = Count(counts[0].least, math.inf), Count(counts[1].least, math.inf)
        return Taken(self._pair[side], *counts)


def _likelihood(parting: Parting) -> tuple[int, ...]:
    fork = parting.fork
    is_loop = fork.kind == "loop"
    is_range = isinstance(fork.shown, ast.Call) and name_in(fork.shown.func) == "range"
    return (
        not parting.is_balanced,
        parting.proof,
        parting.stack[-1].is_users,
        fork.kind == "branch" and bool(_OF_RANK.search(ast.unparse(fork.shown))),
        not is_loop and parting.more.times.least != parting.fewer.times.least,
        fork.kind == "branch" and parting.runs_op,
        is_loop and parting.fewer.passes.least > parting.more.passes.least,
        fork.kind == "branch",
        is_loop and not is_range,
        is_loop,
        len(parting.stack),
        parting.stack[-1].line,
    )


def _still_in_question(partings: list[Parting]) -> Iterator[Parting]:
    """A proven fork explains those that it governs. Only unseen skips before it can explain it."""
    proven = {each for each in partings if each.proof == Proof.PROVEN and not each.is_balanced}
    for each in partings:
        if any(each not in other.governors for other in (each.governors & proven) - {each}):
            continue
        is_unbounded = math.inf in (each.more.times.most, each.fewer.times.most)
        may_shift = (
            is_unbounded
            and each.fork.kind != "loop"
            and any(each in other.governors for other in proven)
        )
        if (
            not proven
            or each in proven
            or (not each.is_balanced and (each.proof == Proof.SEEN or may_shift))
        ):
            yield each


def _exits_inside(parting: Parting, others: Iterable[Parting]) -> list[Parting]:
    """A branch of one rank's may be harmless until a `break` or an exit within it is taken."""
    if parting.fork.kind != "branch" or any(is_inside for _, is_inside in parting.sites):
        return []
    inner = (each for each in others if each.function is parting.function and each is not parting)
    return [
        each
        for each in inner
        if holds(parting.fork.statement, each.stack[-1].line, each.stack[-1].column)
    ]


def _calls_into(package: str, account: Account) -> dict[object, Stack]:
    """The lines of the program that have had a package run ops."""
    found: dict[object, Stack] = {}
    for edge in account.edges():
        for depth, frame in enumerate(edge.target[1:], 1):
            if edge.target[depth - 1].is_users and _package_of(frame) == package:
                found[lines_of(edge.target[:depth])] = edge.target[:depth]
    return found


def _package_of(frame: Frame) -> str:
    return "" if frame.is_users else frame.file.rpartition("-packages/")[2].partition("/")[0]


def _requests_to_package(pair: tuple[Account, Account], suspects: list[Calls]) -> Iterator[Calls]:
    """A trainer may call a collective long after the line that has asked for it."""
    for package in sorted({_package_of(each.stack[-1]) for each in suspects if each.stack} - {""}):
        one, other = (_calls_into(package, each) for each in pair)
        yield from (
            Calls(stack, "")
            for key, stack in (one | other).items()
            if (key in one) != (key in other)
        )


def _ranked(search: _Search) -> list[Parting]:
    # A package has many tests that run no op, and that all ranks decide alike.
    least = {True: Proof.POSSIBLE, False: Proof.SEEN}
    partings = [
        each for each in search.found.values() if each.proof >= least[each.stack[-1].is_users]
    ]
    ranked = sorted(_still_in_question(partings), key=_likelihood, reverse=True)
    exits = _exits_inside(ranked[0], search.found.values()) if ranked else []
    return list(dict.fromkeys(exits + ranked))


def find_partings(
    job: Job, pair: tuple[Account, Account], key: ChannelKey, number: int
) -> list[Parting]:
    """The likeliest comes first. ``number`` is that of the first call which does not pair up."""
    search, suspects = _Search(job, pair), _suspects(_sites_of(pair, key, number))
    for site in suspects:
        search.add_governors_of(site)
    ranked = _ranked(search)
    if any(each.stack[-1].is_users and each.proof >= Proof.SEEN for each in ranked):
        return ranked
    for site in _requests_to_package(pair, suspects):
        search.add_governors_of(site)
    indirect = [
        each for each in search.found.values() if each.is_indirect and each.stack[-1].is_users
    ]
    guesses = [
        each for each in indirect if each.more.times.least > each.fewer.times.least and each.proof
    ]
    return sorted(guesses, key=_likelihood, reverse=True) + ranked
