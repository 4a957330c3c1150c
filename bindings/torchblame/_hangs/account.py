"""What one process has to say about a hang, as exceptions/report/account.cpp has written it."""

import enum
import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

BATCH = "<batch>"  # A frame of this name stands for a loader's giving a batch to its caller.
_PACKAGES = "-packages/"
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


class Frame(NamedTuple):
    file: str
    function: str
    line: int
    column: int  # This and the next are negative where they are not known.
    end_column: int
    is_users: bool
    offset: int


Stack = tuple[Frame, ...]  # The outermost frame comes first.


def lines_of(stack: Stack) -> tuple[tuple[str, str, int], ...]:
    """Unlike the offsets, these are the same under any release of Python."""
    return tuple(frame[:3] for frame in stack)


class Direction(enum.IntEnum):
    ALL = 0
    SEND = 1
    RECEIVE = 2


class ChannelKey(NamedTuple):
    group: str
    direction: int = Direction.ALL
    peer: int = -1  # This is a rank of the group, or negative for any.


class Group(NamedTuple):
    members: Sequence[int] | None
    size: int
    own_rank: int
    timeout: float


class Site(NamedTuple):
    channel: ChannelKey
    op: str
    line: int
    calls: int


class Call(NamedTuple):
    op: str
    bytes: int  # This and the next are negative where the ranks need not agree on one.
    root: int
    dtype: str
    is_blocking: bool
    is_on_device: bool
    shape: list[int] | None
    line: int


class Channel(NamedTuple):
    made: int
    latest: list[Call]

    @property
    def first_known(self) -> int:
        return self.made - len(self.latest) + 1

    def call(self, number: int) -> Call | None:
        is_known = self.first_known <= number <= self.made
        return self.latest[number - self.first_known] if is_known else None

    def since(self, number: int) -> list[Call]:
        return self.latest[max(number - self.first_known, 0) :]


UNUSED = Channel(0, [])


class Edge(NamedTuple):
    source: Stack
    target: Stack
    times: int
    is_anew: bool = False  # One instruction is known to have followed itself.


def _script_in(names: Sequence[str]) -> str:
    return next((each for each in names if each.endswith(".py") and _PACKAGES not in each), "")


class Account:
    """Its lines are numbers until `stack` is asked for them, as few of many ranks are shown."""

    def __init__(self, fields: dict[str, Any], local: Sequence[str] = ()) -> None:
        """``local`` has the names of a rank on this machine."""
        self._fields, self._local = fields, local
        self._stacks: dict[int, Stack] = {0: ()}
        self.rank: int = fields["rank"]
        self.ranks: int = fields["ranks"]
        self.leaving: str = fields["leaving"]
        self.backward_calls: int = fields["backward_calls"]
        self.quiet: float = fields["quiet"]  # It has made no call for this many seconds.
        self.idle: float = fields["idle"]  # It has run no op either for this many.
        self.longest_pause: float = fields["longest_pause"]
        self.standing: int = fields["standing"]
        self.steady: float = fields["steady"]  # It has been in that function for this long.
        self.is_in_c10d: bool = fields["is_in_c10d"]
        self.last_line: int = fields["last_line"]
        self.samples: list[int] = fields["samples"]
        self.unlisted_samples: int = fields["unlisted_samples"]
        self.size_origins: list[int] = fields["size_origins"]
        self.has_lost_edges: bool = fields["has_lost_edges"]
        self.has_lost_calls: bool = fields["has_lost_calls"]
        self.names: list[str] = fields["names"]
        self.worker = Account(fields["worker"], local) if fields["worker"] else None
        self.groups = {
            name: Group(range(*members["range"]) if isinstance(members, dict) else members, *rest)
            for name, members, *rest in fields["groups"]
        }
        names = [row[0] for row in fields["groups"]]
        keys = [ChannelKey(names[row[0]], row[1], row[2]) for row in fields["channels"]]
        self.sites = [Site(keys[channel], *rest) for channel, *rest in fields["sites"]]
        kinds = [
            Call._make((self.sites[site].op, *rest, self.sites[site].line))
            for site, *rest in fields["kinds"]
        ]
        self.channels = {
            key: Channel(row[3], [kinds[each] for each in row[4]])
            for key, row in zip(keys, fields["channels"], strict=True)
        }
        self.last_channel = keys[fields["last_channel"]] if fields["last_channel"] >= 0 else None

    @classmethod
    def read(cls, text: bytes, local: Sequence[str] = ()) -> Self | None:
        """The text may be another release's, or that of a record which was being written."""
        try:
            return cls(json.loads(text.decode(errors="surrogateescape")), local)
        except (ValueError, LookupError, TypeError):
            return None

    @cached_property
    def _lines(self) -> dict[int, list[int]]:
        return {row[0]: row for row in self._fields["lines"]}

    def _local_file(self, path: str) -> str:
        """Another machine may have the program and its packages in other folders."""
        if not self._local or path in self._local:
            return path
        _, packages, inside = path.partition(_PACKAGES)
        if packages:
            return next((each for each in self._local if each.endswith(packages + inside)), path)
        (home, script), (own_home, own_script) = (
            os.path.split(_script_in(each)) for each in (self.names, self._local)
        )
        is_moved = script == own_script and path.startswith(home + os.sep)
        return own_home + path.removeprefix(home) if is_moved else path

    def stack(self, line: int) -> Stack:
        if line not in self._stacks and line in self._lines:
            _, caller, file, function, number, column, end, is_users, offset = self._lines[line]
            path, name = self._local_file(self.names[file]), self.names[function]
            frame = Frame(path, name, number, column, end, bool(is_users), offset)
            self._stacks[line] = self.stack(caller) + (
                () if name.endswith(_COMPREHENSIONS) else (frame,)
            )
        return self._stacks.get(line, ())

    def edges(self) -> Iterator[Edge]:
        for source, target, times, is_doubtful in self._fields["edges"]:
            is_anew = source == target and not is_doubtful
            yield Edge(self.stack(source), self.stack(target), times, is_anew)

    @property
    def last_call(self) -> Call | None:
        return self.channels[self.last_channel].latest[-1] if self.last_channel else None

    @property
    def is_in_last_call(self) -> bool:
        """True if it was seen to stand in the line of that call, or has failed there."""
        call = self.last_call
        if call is None or self.leaving == "well":
            return False
        if self.leaving == "gave_up" and self.last_line == call.line:
            return True
        return self.standing == call.line != 0
