"""Finds the first call about which the ranks of a group disagree."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchblame._hangs.account import UNUSED, Account, Call, Channel, ChannelKey, Direction
from torchblame._hangs.job import Job


class Side(NamedTuple):
    """Some ranks that have made the same call."""

    accounts: list[Account]
    channel: ChannelKey
    call: Call  # This is that of the first of them.


class Mismatch(NamedTuple):
    number: int
    difference: str
    sides: list[Side]  # The smallest comes first.


def _difference(calls: list[Call]) -> str | None:
    if len({each.op for each in calls}) > 1:
        return "op"
    if len({each.bytes for each in calls if each.bytes >= 0}) > 1:
        return "dtype" if len({each.dtype for each in calls}) > 1 else "size"
    return "root" if len({each.root for each in calls}) > 1 else None


def _numbers_in_doubt(channels: list[Channel]) -> list[int]:
    """Each rank is compared only with the one whose count is nearest, which is quick for many."""
    ordered = sorted(channels, key=lambda each: each.made)
    terms = ((each, [call[:3] for call in each.latest]) for each in ordered)
    numbers: set[int] = set()
    for (behind, own), (ahead, others) in itertools.pairwise(terms):
        first = max(behind.first_known, ahead.first_known)
        shared = own[first - behind.first_known :]
        same = others[first - ahead.first_known :][: len(shared)]
        if shared != same:
            pairs = enumerate(zip(shared, same, strict=True), first)
            numbers.update(number for number, (one, other) in pairs if one != other)
    return sorted(numbers)


def _has_got_past(account: Account, key: ChannelKey, number: int) -> bool:
    """gloo lets some calls that differ go through."""
    later = account.channels[key].since(number)
    is_elsewhere = account.leaving == "well" or (
        bool(later)
        and account.leaving != "gave_up"  # A call that has failed has left its line too.
        and any(each not in (0, later[-1].line) for each in (account.standing, account.last_line))
    )
    returned = later if account.last_channel != key or is_elsewhere else later[:-1]
    return account.leaving == "well" or any(each.is_blocking for each in returned)


def _in_group(key: ChannelKey, accounts: list[Account]) -> Mismatch | None:
    for number in _numbers_in_doubt([each.channels[key] for each in accounts]):
        made = [(each, call) for each in accounts if (call := each.channels[key].call(number))]
        difference = _difference([call for _, call in made])
        if difference is None or all(_has_got_past(each, key, number) for each, _ in made):
            continue
        sides: dict[object, Side] = {}
        for account, call in made:
            terms = call.op if difference == "op" else call[:3]
            sides.setdefault(terms, Side([], key, call)).accounts.append(account)
        return Mismatch(number, difference, sorted(sides.values(), key=lambda s: len(s.accounts)))
    return None


def _of_messages(job: Job, has_aborted: bool) -> Iterator[Mismatch]:
    """gloo pairs messages by their tags too, so a size alone proves nothing while it runs."""
    for receiver in job.accounts.values():
        key, received = receiver.last_channel, receiver.last_call
        if not key or not received or key.direction != Direction.RECEIVE:
            continue
        rank = job.rank_of(key.group, key.peer)
        if rank is None or (sender := job.accounts.get(rank)) is None:
            continue
        number = receiver.channels[key].made
        back = ChannelKey(key.group, Direction.SEND, receiver.groups[key.group].own_rank)
        sent = sender.channels.get(back, UNUSED).call(number)
        if sent and (has_aborted or sent.is_on_device) and sent.bytes > received.bytes >= 0:
            sides = [Side([receiver], key, received), Side([sender], back, sent)]
            yield Mismatch(number, "size" if sent.dtype == received.dtype else "dtype", sides)


def find_mismatch(job: Job, has_aborted: bool) -> Mismatch | None:
    users = defaultdict(list)
    for account in job.accounts.values():
        for key in account.channels:
            if key.direction == Direction.ALL:
                users[key].append(account)
    found = (_in_group(key, accounts) for key, accounts in users.items())
    return next(filter(None, itertools.chain(found, _of_messages(job, has_aborted))), None)
