"""Sees a process join a job, make its groups, take its batches and leave."""

import inspect
import json
from collections.abc import Sequence
from typing import Any

from torchblame._extension import C
from torchblame._launch.stalls import Stalls
from torchblame._patches.patch import Function, Patch, Patches, wrapping
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent, uncompiled

_C10D, _FEATURE = "torch.distributed.distributed_c10d", "the reports of hangs"


def _members_text(ranks: Sequence[int]) -> str:
    even = range(ranks[0], ranks[-1] + 1, max(ranks[1] - ranks[0], 1))
    is_even = list(even) == list(ranks)
    return json.dumps({"range": [even.start, even.stop, even.step]} if is_even else list(ranks))


@wrapping
def _counting_batches(original: Function) -> Function:
    @transparent
    def __next__(self: object) -> object:
        batch = original(self)
        C.count_batch()
        return batch

    return __next__


_FOR_RANKS = Patches(
    [
        Patch(
            "torch.utils.data.dataloader",
            "_BaseDataLoaderIter.__next__",
            _counting_batches,
            _FEATURE,
        )
    ]
)


def patches_for_groups(stalls: Stalls) -> list[Patch]:
    @uncompiled
    def note_group(make: Function, args: Any, kwargs: Any, group: Any) -> None:
        given = inspect.signature(make).bind(*args, **kwargs).arguments
        if isinstance(group, int) or group.size() < 2 or given["backend"] == "fake":
            return
        if not given["global_ranks_in_group"]:
            stalls.join(given["store"], group.rank(), group.size())
            _FOR_RANKS.group().acquire()
        members = _members_text(given["global_ranks_in_group"] or range(group.size()))
        timeout = given["timeout"].total_seconds()
        C.record_group(group.group_name, members, group.size(), group.rank(), timeout)

    @wrapping
    def noting_groups(original: Function) -> Function:
        def _new_process_group_helper(*args: Any, **kwargs: Any) -> Any:
            made = original(*args, **kwargs)
            without_failing(note_group, original, args, kwargs, made[0])
            return made

        return _new_process_group_helper

    @wrapping
    def noting_end(original: Function) -> Function:
        def _update_default_pg(pg: object) -> None:
            if pg is None:
                without_failing(stalls.destroy_groups)
            original(pg)

        return _update_default_pg

    return [
        Patch(_C10D, "_new_process_group_helper", noting_groups, _FEATURE),
        Patch(_C10D, "_update_default_pg", noting_end, _FEATURE),
    ]
