"""Sorts a rank's edges by the function in which they lead from one statement to another."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchblame._hangs.account import Account, Edge, Stack, lines_of

# A function, as called from one chain of lines. Its last entry has no line.
Scope = tuple[tuple[str, str, int], ...]


def scope_of(stack: Stack, depth: int) -> Scope:
    return (*lines_of(stack[:depth]), (*stack[depth][:2], 0))


class Crossing(NamedTuple):
    """A part of an edge. Its stacks begin in one function, and are empty for what is outside."""

    source: Stack
    target: Stack
    times: int
    is_to_op: bool = True  # If not, the rank has only come to stand there.
    # These two are for a part whose ends are in one statement.
    may_be_anew: bool = False
    goes_back: bool = False


def _parts(edge: Edge, is_to_op: bool) -> Iterator[tuple[Scope, Crossing]]:
    source, target, times, goes_back = edge
    shorter = min(len(source), len(target))
    shared = next((each for each in range(shorter) if source[each] != target[each]), shorter)
    may_be_anew = is_to_op
    if shared < shorter and source[shared][:2] == target[shared][:2]:
        may_be_anew = goes_back = target[shared].offset < source[shared].offset
        shared += 1
    for depth in range(shared):
        ends = source[depth:], target[depth:]
        yield scope_of(source, depth), Crossing(*ends, times, is_to_op, may_be_anew, goes_back)
    for depth in range(shared, len(source)):
        yield scope_of(source, depth), Crossing(source[depth:], (), times, is_to_op)
    for depth in range(shared, len(target)):
        yield scope_of(target, depth), Crossing((), target[depth:], times, is_to_op)


def crossings_of(account: Account) -> dict[Scope, list[Crossing]]:
    """They include the way from the rank's last op to where it is now."""
    last, standing = account.stack(account.last_line), account.stack(account.standing)
    edges = [(each, True) for each in account.edges()]
    if account.leaving == "well":
        edges.append((Edge(last, (), 1), False))
    elif standing and last:
        edges.append((Edge(last, standing, 1), False))
    found = defaultdict(list)
    for edge, is_to_op in edges:
        for scope, crossing in _parts(edge, is_to_op):
            found[scope].append(crossing)
    return found
