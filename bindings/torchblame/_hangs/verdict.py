"""Decides what the accounts of a job give reason to say, and which line to blame."""

from collections.abc import Iterable
from typing import Any

from torchblame._hangs.account import Account, ChannelKey, Direction, lines_of
from torchblame._hangs.job import Job
from torchblame._hangs.mismatches import Mismatch, Side, find_mismatch
from torchblame._hangs.partings import Parting, Proof, find_partings
from torchblame._hangs.sheet import Sheet, is_stuck
from torchblame._hangs.waits import SECONDS_TO_STALL, Wait, find_cycle, find_waits

Diagnosis = dict[str, Any]

_MAX_SIDES, _MAX_SEARCHES = 3, 4
# These two are as for a process that SIGTERM finds standing, in exceptions/rules/deaths.cpp.
_SHORTEST_STALL, _PAUSES_IN_STALL = 5, 3


def _is_long_enough(accounts: Iterable[Account], seconds: float, end: str) -> bool:
    """Healthy jobs are interrupted too, and mostly while some rank waits."""
    usual = min(each.longest_pause for each in accounts)
    is_stall = seconds >= max(_SHORTEST_STALL, _PAUSES_IN_STALL * usual)
    return end in ("timeout", "not_yet") or (is_stall and end != "abort")


def _partings(
    job: Job, pair: tuple[Account, Account], key: ChannelKey, number: int
) -> list[Parting]:
    """The two ends of a message are on different lines as a matter of course."""
    return find_partings(job, pair, key, number) if key.direction == Direction.ALL else []


def _size_origin(sides: list[Side], number: int) -> tuple[Account, int] | None:
    one, other = sides[0].call.shape, sides[1].call.shape
    if not one or not other or len(one) != len(other) or one == other:
        return None
    dim = next(each for each in range(len(one)) if one[each] != other[each])
    for side in sides:
        for account in side.accounts:
            is_last = (
                account.last_channel == side.channel
                and account.channels[side.channel].made == number
            )
            if is_last and account.size_origins and account.size_origins[dim]:
                return account, account.size_origins[dim]
    return None


def _has_own_group(job: Job, side: Side) -> bool:
    ranks = {each.rank for each in side.accounts}
    used = {key.group for key in side.accounts[0].channels} - {side.channel.group}
    return any(set(job.members.get(name, ())) == ranks for name in used)


def _side_without_group(job: Job, mismatch: Mismatch) -> Side | None:
    """Its call is new to it, and may lack the `group=` that its others have."""
    for side in mismatch.sides:
        account = side.accounts[0]
        calls = sum(each.calls for each in account.sites if each.line == side.call.line)
        if calls == 1 and side.call.op != "barrier" and _has_own_group(job, side):
            return side
    return None


def _blame_mismatch(sheet: Sheet, job: Job, mismatch: Mismatch, forgetful: Side | None) -> None:
    first, last = mismatch.sides[0], mismatch.sides[-1]
    pair = first.accounts[0], last.accounts[0]
    stacks = pair[0].stack(first.call.line), pair[1].stack(last.call.line)
    is_one_line = lines_of(stacks[0]) == lines_of(stacks[1])
    partings = _partings(job, pair, first.channel, mismatch.number)
    if mismatch.difference != "op":
        is_meant = is_one_line or any(each.is_balanced for each in partings)
        if is_meant and not any(
            e.proof >= Proof.SEEN and not e.is_balanced and not e.is_indirect for e in partings
        ):
            if mismatch.difference == "size" and (
                origin := _size_origin(mismatch.sides, mismatch.number)
            ):
                sheet.blame("size_origin", origin[0].stack(origin[1]), is_one_line)
            else:
                sheet.blame("call", stacks[0], is_one_line)
            return
    if forgetful:
        sheet.blame("call_of_subgroup", stacks[0], False)
        sheet.list_partings(partings)
    elif partings:
        sheet.blame_partings(partings)


def _of_mismatch(job: Job, mismatch: Mismatch, waits: dict[int, Wait], end: str) -> Diagnosis:
    forgetful = _side_without_group(job, mismatch)
    sides = sorted(mismatch.sides, key=lambda each: each is not forgetful)
    mismatch = mismatch._replace(sides=sides[: _MAX_SIDES - 1] + sides[_MAX_SIDES - 1 :][-1:])
    sheet = Sheet(job, "mismatch", end, max(each.quiet for each in job.accounts.values()))
    sheet.is_about(sides[0].channel, mismatch.number)
    sheet.facts["difference"] = mismatch.difference
    _blame_mismatch(sheet, job, mismatch, forgetful)
    waits = dict(waits)
    for side in sides:
        for account in side.accounts:
            waits[account.rank] = Wait(account, side.channel, mismatch.number, side.call, [])
    sheet.add_all_ranks(waits)
    shown = {(each["file"], each["line"]) for each in sheet.diagnosis["related"]}
    for index, side in enumerate(mismatch.sides):
        account = side.accounts[0]
        sheet.add_side(
            (each.rank for each in side.accounts), "has_called", (side.channel, side.call)
        )
        stack = account.stack(side.call.line)
        if not any((each.file, each.line) in shown for each in stack):
            sheet.relate("differing_call", stack, index)
    return sheet.diagnosis


def _of_cycle(job: Job, cycle: list[Wait], waits: dict[int, Wait], end: str) -> Diagnosis:
    sheet = Sheet(job, "deadlock", end, min(each.account.quiet for each in cycle))
    sheet.is_about(cycle[0].channel, cycle[0].number)
    partings: dict[object, Parting] = {}
    for wait, after in list(zip(cycle, cycle[1:] + cycle[:1], strict=True))[:_MAX_SEARCHES]:
        for each in _partings(job, (wait.account, after.account), wait.channel, wait.number):
            partings.setdefault(lines_of(each.stack), each)
    for wait in cycle:
        sheet.add_side([wait.account.rank], "waiting", (wait.channel, wait.call))
    stacks = [each.account.stack(each.call.line) for each in cycle]
    if partings:
        sheet.blame_partings(sorted(partings.values(), key=lambda each: -each.proof))
    elif len({lines_of(each) for each in stacks}) == 1:
        sheet.blame("call", stacks[0], True)
    sheet.add_all_ranks(waits)
    return sheet.diagnosis


def _start_on_wait(
    job: Job, standstill: str, wait: Wait, waits: dict[int, Wait], end: str
) -> Sheet:
    alike = [each for each in waits.values() if each.absent is wait.absent]
    sheet = Sheet(job, standstill, end, max(each.account.quiet for each in alike))
    sheet.is_about(wait.channel, wait.number)
    sheet.add_side((each.account.rank for each in alike), "waiting", (wait.channel, wait.call))
    return sheet


def _of_departure(
    job: Job, wait: Wait, gone: list[int], waits: dict[int, Wait], end: str
) -> Diagnosis:
    sheet = _start_on_wait(job, "departure", wait, waits, end)
    sheet.add_side(gone, "ended")
    pair = job.accounts[gone[0]], wait.account
    if partings := _partings(job, pair, wait.channel, wait.number):
        sheet.blame_partings(partings)
    sheet.add_all_ranks(waits)
    return sheet.diagnosis


def _blame_worker(sheet: Sheet, worker: Account, seconds: float, rank: int | None) -> None:
    stack = worker.stack(worker.standing)
    sheet.show_samples(worker)
    if is_stuck(worker, seconds):
        sheet.blame("stuck_worker", stack, sheet.facts["end"] == "timeout", rank)
    else:
        sheet.add_party("moving", stack)


def _of_absence(job: Job, waits: dict[int, Wait], end: str) -> Diagnosis | None:
    """It follows the waits to the ranks that wait for nobody."""
    blocked = {rank: each for rank, each in waits.items() if each.is_blocked}
    lists = {id(each.absent): each for each in reversed(blocked.values())}.values()
    ends = ((wait, [each for each in wait.absent if each not in blocked]) for wait in lists)
    wait, absent = next(((wait, absent) for wait, absent in ends if absent), (None, []))
    if wait is None:
        return None
    sheet = _start_on_wait(job, "absence", wait, blocked, end)
    seconds, known = sheet.facts["seconds"], [job.accounts[e] for e in absent if e in job.accounts]
    # A peer that has given no account may have died, and so closed its connections.
    if not _is_long_enough(job.accounts.values(), seconds, end) or (
        end == "lost_peer" and not known
    ):
        return None
    sheet.add_side(absent, "standing")
    stuck = next((each for each in known if each.worker or is_stuck(each, seconds)), None)
    if stuck and stuck.worker:
        _blame_worker(sheet, stuck.worker, min(seconds, stuck.idle), stuck.rank)
    elif stuck:
        sheet.show_samples(stuck)
        is_certain = end == "timeout" and len(absent) == 1 and stuck.idle >= SECONDS_TO_STALL
        sheet.blame("stuck", stuck.stack(stuck.standing), is_certain, stuck.rank)
    sheet.add_all_ranks(waits)
    return sheet.diagnosis


def _of_agreement(job: Job, own: Account, end: str) -> Diagnosis | None:
    key, call = own.last_channel, own.last_call
    if not key or not call or len(job.accounts) < job.size or end == "lost_peer":
        return None
    ranks = job.members.get(key.group, ()) if key.direction == Direction.ALL else [own.rank]
    members = [job.accounts[each] for each in ranks if each in job.accounts]
    seconds = min(each.quiet for each in members)
    are_held = all(each.is_in_last_call and each.is_in_c10d for each in members)
    # A rank that has come just too late has issued the same too.
    has_failed = end == "timeout" and seconds >= own.quiet / 2
    if not (are_held or has_failed) or not _is_long_enough(members, seconds, end):
        return None
    sheet = Sheet(job, "agreement", end, seconds)
    sheet.is_about(key, own.channels[key].made)
    sheet.add_all_ranks({})
    return sheet.diagnosis


def judge_loader(job: Job, own: Account, end: str, seconds: float) -> Diagnosis | None:
    if own.worker is None or not _is_long_enough([own], seconds, end):
        return None
    if end != "timeout" and not is_stuck(own.worker, seconds):
        return None
    sheet = Sheet(job, "loader", end, seconds)
    _blame_worker(sheet, own.worker, seconds, own.rank if own.ranks else None)
    return sheet.diagnosis


def judge(job: Job, own: Account, end: str) -> Diagnosis | None:
    """``end`` says what has ended the wait. There is no result if the job does not hang."""
    waits = find_waits(job)
    has_aborted = end == "abort" or any(each.leaving == "failed" for each in job.accounts.values())
    if mismatch := find_mismatch(job, has_aborted):
        return _of_mismatch(job, mismatch, waits, end)
    if has_aborted:
        return None
    if cycle := find_cycle(waits):
        return _of_cycle(job, cycle, waits, end)
    ended = {rank for rank, each in job.accounts.items() if each.leaving == "well"}
    for wait in waits.values() if ended else ():
        if wait.is_blocked and (gone := sorted(ended.intersection(wait.absent))):
            return _of_departure(job, wait, gone, waits, end)
    if any(each.is_blocked for each in waits.values()):
        return _of_absence(job, waits, end)
    if own.worker and end != "not_yet":
        return judge_loader(job, own, end, own.idle)
    return None if waits else _of_agreement(job, own, end)
