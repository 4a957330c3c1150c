"""Fills in the fields of a hang's diagnosis, which exceptions/report/hang.h describes."""

from collections.abc import Iterable
from typing import Any

from torchblame._hangs.account import BATCH, Account, Call, ChannelKey, Direction, Stack, lines_of
from torchblame._hangs.job import Job
from torchblame._hangs.partings import Parting, Proof, Taken
from torchblame._hangs.waits import Wait

_MAX_PARTIES, _MAX_FORKS = 4, 3
_SECONDS_UNSEEN = 1.5  # A watchdog first looks after about this many.


def _without_batch(stack: Stack) -> Stack:
    return stack[:-1] if stack and stack[-1].function == BATCH else stack


def _place(stack: Stack) -> dict[str, Any]:
    frame = _without_batch(stack)[-1]
    columns = {"column": frame.column, "end_column": frame.end_column}
    known = {name: value for name, value in columns.items() if value >= 0}
    return {"file": frame.file, "line": frame.line, "function": frame.function, **known}


def _to_own_line(stack: Stack) -> Stack:
    own = [depth for depth, frame in enumerate(_without_batch(stack)) if frame.is_users]
    return stack[: own[-1] + 1] if own else stack


def is_stuck(account: Account, seconds: float) -> bool:
    """True if it has been in one function for a good part of a wait."""
    return account.standing != 0 and account.steady >= (seconds - _SECONDS_UNSEEN) / 3


class Sheet:
    def __init__(self, job: Job, standstill: str, end: str, seconds: float) -> None:
        self._job = job
        self.facts: dict[str, Any] = {"standstill": standstill, "end": end, "seconds": seconds}
        self.facts |= {"sides": [], "parties": [], "forks": []}
        self.diagnosis: dict[str, Any] = {"kind": "hang", "blame": {}, "related": []}
        self.diagnosis["evidence"] = {"hang": self.facts}

    def is_about(self, channel: ChannelKey, number: int) -> None:
        members = self._job.members.get(channel.group, ())
        is_all = len(members) == self._job.size
        self.facts |= {"number": number, "group": [] if is_all else sorted(set(members) - {-1})}

    def _call(self, channel: ChannelKey, call: Call) -> dict[str, Any]:
        peer = call.root if channel.direction == Direction.ALL else channel.peer
        fields = {"op": call.op, "dtype": call.dtype, "shape": call.shape, "bytes": call.bytes}
        return fields | {"peer": self._job.rank_of(channel.group, peer)}

    def add_side(
        self, ranks: Iterable[int], doing: str, made: tuple[ChannelKey, Call] | None = None
    ) -> None:
        call = made and self._call(*made)
        self.facts["sides"].append({"ranks": sorted(ranks), "doing": doing, "call": call})

    def relate(self, relation: str, stack: Stack, index: int | None = None) -> None:
        if _without_batch(stack):
            self.diagnosis["related"].append(
                _place(stack) | {"relation": relation, "offender": index}
            )

    def blame(self, why: str, stack: Stack, is_certain: bool, rank: int | None = None) -> None:
        if not (stack := _without_batch(stack)):
            return
        in_files = (
            depth for depth, each in enumerate(stack) if each.is_users and each.file != "<string>"
        )
        first = next(in_files, 0)
        calls = [{"file": f.file, "line": f.line, "function": f.function} for f in stack[first:]]
        self.diagnosis["blame"] = _place(stack) | {"stack": calls, "rank": rank}
        self.facts |= {"line": why, "is_certain": is_certain}
        if (own := _to_own_line(stack)) != stack:
            self.relate("own_code", own)

    def blame_partings(self, partings: list[Parting]) -> None:
        first = partings[0]
        is_certain = len(partings) == 1 and first.proof == Proof.PROVEN and not first.is_balanced
        is_certain &= not first.is_indirect
        self.blame("fork", first.stack, is_certain)
        self.relate("last_before_raise", first.last_op)
        if site := first.unequal_calls:
            self._show_unequal_calls(first.pair, site.op, _to_own_line(site.stack))
        self.list_partings(partings, first=1)

    def _show_unequal_calls(self, pair: tuple[Account, Account], op: str, stack: Stack) -> None:
        """The counts are those of the line that is shown, from wherever that was called."""

        def times(account: Account) -> dict[str, Any]:
            sites = (each for each in account.sites if each.op == op)
            count = sum(
                each.calls for each in sites if stack[-1][:3] in lines_of(account.stack(each.line))
            )
            return {"rank": account.rank, "count": count, "is_exact": True}

        fewer, more = sorted(map(times, pair), key=lambda each: each["count"])
        if fewer["count"] != more["count"]:
            self.facts["unequal_calls"] = {"op": op, "more": more, "fewer": fewer}
            self.relate("unequal_calls", stack)

    def list_partings(self, partings: list[Parting], first: int = 0) -> None:
        def times(taken: Taken) -> dict[str, Any]:
            least, most = taken.times
            return {"rank": taken.account.rank, "count": least, "is_exact": least == most}

        for index, each in enumerate(partings[:_MAX_FORKS]):
            has_left = each.fewer.passes.least > each.more.passes.least
            counts = {"more": times(each.more), "fewer": times(each.fewer), "has_left": has_left}
            self.facts["forks"].append({"kind": each.fork.kind, "runs_op": each.runs_op, **counts})
            if index >= first:
                self.relate("other_fork", each.stack, index)
        self.facts["unlisted_forks"] = len(partings[_MAX_FORKS:])

    def show_samples(self, account: Account) -> None:
        self.diagnosis["samples"] = [str(each) for each in account.samples]
        self.diagnosis["evidence"]["sample_basis"] = "loading"
        self.facts["unlisted_samples"] = account.unlisted_samples

    def add_party(self, doing: str, stack: Stack, **fields: object) -> None:
        self.relate("whereabouts", stack, len(self.facts["parties"]))
        self.facts["parties"].append({"doing": doing, **fields})

    def _whereabouts(self, account: Account, wait: Wait | None) -> tuple[str, int, Any]:
        """What a rank is doing, on which line, and in which call."""
        has_died_in_call = (
            account.leaving == "failed" and wait and wait.call.line == account.last_line
        )
        if account.leaving in ("well", "failed") and not has_died_in_call:
            return "ended" if account.leaving == "well" else "failed", account.last_line, None
        if account.is_in_last_call and account.last_channel and account.last_call:
            return "waiting", account.last_call.line, (account.last_channel, account.last_call)
        if wait and (wait.is_blocked or not account.standing):
            return "has_called", wait.call.line, (wait.channel, wait.call)
        if not account.standing:
            return "unseen", account.last_line, None
        if account.worker:
            return "awaiting_worker", account.standing, None
        is_still = is_stuck(account, min(account.quiet, self.facts["seconds"]))
        return "standing" if is_still else "moving", account.standing, None

    def add_all_ranks(self, waits: dict[int, Wait]) -> None:
        """Ranks that are alike share an entry, and the rarest entries come first."""
        alike: dict[object, tuple[str, Stack, Any, list[Account]]] = {}
        for rank, account in self._job.accounts.items():
            doing, line, made = self._whereabouts(account, waits.get(rank))
            stack, call = account.stack(line), made and self._call(*made)
            if (
                call
                and made[0].direction != Direction.ALL
                and len(self._job.accounts) > _MAX_PARTIES
            ):
                call["peer"] = None  # Each rank has another.
            key = doing, lines_of(stack), call and (call["op"], call["peer"])
            alike.setdefault(key, (doing, stack, call, []))[3].append(account)
        entries = sorted(alike.values(), key=lambda each: len(each[3]))
        # The line that has called a trainer is the same for all, and tells nothing.
        outer = {_to_own_line(stack) for _, stack, _, _ in entries}
        shown = entries[: _MAX_PARTIES - 1] + entries[_MAX_PARTIES - 1 :][-1:]
        for doing, stack, call, accounts in shown:
            own = _to_own_line(stack)
            is_telling = (
                not all(each[: len(own)] == own for each in outer) or len(stack) - len(own) < 3
            )
            steps = [each.backward_calls for each in accounts]
            self.add_party(
                doing,
                own if is_telling else stack,
                ranks=[each.rank for each in accounts],
                call=call,
                least_backward_calls=min(steps),
                most_backward_calls=max(steps),
            )
        self.facts["unlisted_ranks"] = len(self._job.accounts) - sum(len(each[3]) for each in shown)
        if silent := [each for each in range(self._job.size) if each not in self._job.accounts]:
            self.add_party("silent", (), ranks=silent)
