"""Finds who waits for whom."""

import graphlib
import linecache
from collections.abc import Iterator
from typing import NamedTuple

from torchblame._hangs.account import UNUSED, Account, Call, ChannelKey, Direction
from torchblame._hangs.job import Job

SECONDS_TO_STALL = 3


class Wait(NamedTuple):
    """A call that has no counterpart."""

    account: Account
    channel: ChannelKey
    number: int
    call: Call
    absent: list[int]
    is_blocked: bool = False  # The rank was seen to be held up by it.


def _wait_in(account: Account, key: ChannelKey, number: int, absent: list[int]) -> Iterator[Wait]:
    channel = account.channels[key]
    if call := channel.call(max(number, channel.first_known)):
        yield Wait(account, key, number, call, absent)


def _may_wait_for_silent(account: Account, key: ChannelKey) -> bool:
    call = account.last_call
    is_held = account.is_in_last_call or bool(call and call.is_on_device)
    return account.last_channel == key and is_held


def _in_group(job: Job, name: str) -> Iterator[Wait]:
    key, members = ChannelKey(name), [each for each in job.members[name] if each >= 0]
    made = {
        each: job.accounts[each].channels.get(key, UNUSED).made
        for each in members
        if each in job.accounts
        and (key in job.accounts[each].channels or not job.accounts[each].has_lost_calls)
    }
    fewest, most = min(made.values(), default=0), max(made.values(), default=0)
    behind = [rank for rank, count in made.items() if count == fewest]
    silent = [each for each in members if each not in job.accounts]
    for rank, count in made.items():
        if count > fewest:
            yield from _wait_in(job.accounts[rank], key, fewest + 1, behind)
        elif silent and fewest == most and _may_wait_for_silent(job.accounts[rank], key):
            yield from _wait_in(job.accounts[rank], key, count, silent)


def _for_messages(job: Job, account: Account) -> Iterator[Wait]:
    for key, channel in account.channels.items():
        if key.direction == Direction.ALL or (rank := job.rank_of(key.group, key.peer)) is None:
            continue
        if (peer := job.accounts.get(rank)) is None:
            if _may_wait_for_silent(account, key):
                yield from _wait_in(account, key, channel.made, [rank])
            continue
        is_send = key.direction == Direction.SEND
        way = Direction.RECEIVE if is_send else Direction.SEND
        back = ChannelKey(key.group, way, account.groups[key.group].own_rank)
        answered = peer.channels.get(back, UNUSED).made
        # A call that receives from anyone may have taken the message.
        is_in_doubt = peer.has_lost_calls or (is_send and back._replace(peer=-1) in peer.channels)
        if channel.made > answered and not is_in_doubt:
            yield from _wait_in(account, key, answered + 1, [rank])


def _stands_in_wait(job: Job, account: Account) -> bool:
    """The wait for an asynchronous call is written in C++, and so has no frame."""
    stack = account.stack(account.standing)
    if not stack or not job.has_source(stack[-1].file):
        return False
    return ".wait(" in linecache.getline(stack[-1].file, stack[-1].line)


def _holding_up(job: Job, waits: list[Wait]) -> Wait:
    account = waits[0].account
    latest = next((each for each in waits if each.channel == account.last_channel), None)
    if latest and account.is_in_last_call:
        return latest._replace(is_blocked=True)
    # The CPU runs ahead of a device, and comes to stand at any later line.
    on_device = [each for each in waits if each.call.is_on_device]
    if on_device and account.idle >= SECONDS_TO_STALL and account.worker is None:
        return on_device[0]._replace(is_blocked=True)
    is_blocked = account.leaving == "gave_up" or _stands_in_wait(job, account)
    return (latest or waits[0])._replace(is_blocked=is_blocked and len(waits) == 1)


def find_waits(job: Job) -> dict[int, Wait]:
    """Each rank has the one that is likeliest to hold it up."""
    of_rank: dict[int, list[Wait]] = {}
    for name in job.members:
        for wait in _in_group(job, name):
            of_rank.setdefault(wait.account.rank, []).append(wait)
    for account in job.accounts.values():
        if messages := list(_for_messages(job, account)):
            of_rank.setdefault(account.rank, []).extend(messages)
    return {
        rank: _holding_up(job, waits)
        for rank, waits in sorted(of_rank.items())
        if waits[0].account.leaving != "well"
    }


def find_cycle(waits: dict[int, Wait]) -> list[Wait]:
    """Each of these is held up by the next, and the last by the first."""
    blocked = {rank: wait for rank, wait in waits.items() if wait.is_blocked}
    # Many ranks share one list of the absent, which is a node of its own to keep the graph small.
    graph: dict[int, list[int]] = {}
    for rank, wait in blocked.items():
        graph[rank] = [-id(wait.absent)]
        if -id(wait.absent) not in graph:
            graph[-id(wait.absent)] = [each for each in wait.absent if each in blocked]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        ranks = [each for each in reversed(error.args[1][1:]) if each >= 0]
        first = ranks.index(min(ranks))
        return [blocked[each] for each in ranks[first:] + ranks[:first]]
    return []
