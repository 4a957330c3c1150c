"""Answers the questions of `anomaly/findings/program.h`, which a suspicion leads to."""

import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from torchblame._extension import C
from torchblame._introspect import dataflow, heap, hidden, nan_tests, optimizers, registrations
from torchblame._introspect.modules import (
    class_names,
    own_tensors,
    path_and_root,
    state_of,
    with_descendants,
)
from torchblame._introspect.syntax import Position
from torchblame._runtime import found, modes, repeats
from torchblame._runtime.found import Found, Step
from torchblame._util.uncompiled import uncompiled

_Stack = Sequence[tuple[Any, ...]]


def _positions(stack: _Stack) -> list[Position]:
    return [Position(*row) for row in stack]


def _has_storage(tensor: object, storage: int) -> bool:
    return isinstance(tensor, Tensor) and C.storage_id(tensor) == storage


@uncompiled
def may_reach(source: _Stack, user: _Stack) -> bool:
    return dataflow.may_reach(_positions(source), _positions(user))


@uncompiled
def tests_value(source: _Stack, is_inf: bool) -> bool | None:
    return nan_tests.tests_value(tuple(_positions(source)), is_inf)


@uncompiled
def may_mend_weights() -> bool:
    running = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(map(nan_tests.may_replace_nans, running))


@uncompiled
def may_be_stepped(source: _Stack) -> bool:
    return dataflow.may_be_stepped(_positions(source))


@uncompiled
def hidden_among(storages: list[int]) -> list[hidden.Hiding]:
    return list(hidden.hidden_among(set(storages)))


@uncompiled
def optimised_storages() -> list[tuple[int]]:
    # One that was built before watching began, and has not stepped since, is known to nobody.
    for optimizer in C.instances_of(Optimizer, [sys.modules]):
        optimizers.note_made(optimizer)
    weights = optimizers.all_parameters()
    return [(C.storage_id(each),) for each in weights if isinstance(each, Tensor)]


@uncompiled
def constructions_of(storage: int) -> list[tuple[C.Site, list[str]]]:
    def owns(module: Module) -> bool:
        return any(_has_storage(each, storage) for _, each in own_tensors(module, "_parameters"))

    owners = filter(owns, with_descendants(heap.found_so_far()))
    sites = ((registrations.construction_of(each), each) for each in owners)
    return [(site, class_names(path_and_root(owner)[1])) for site, owner in sites if site]


@uncompiled
def replacements() -> list[tuple[C.Site, list[Tensor]]]:
    return list(registrations.replacements())


@uncompiled
def wrappers_of(storage: int) -> list[tuple[int, list[str]]]:
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return []
    heap.search(storage, "wrapper")
    return [
        (each.process_group.size(), class_names(each.module))
        for each in heap.found_so_far()
        if isinstance(each, DistributedDataParallel)
        if any(_has_storage(weight, storage) for weight in state_of([each])[0])
    ]


@uncompiled
def replicas(storages: list[int], most_weights: int) -> list[tuple[str, list[int], list[Tensor]]]:
    stepped = set(storages)
    wrappers: list[Any] = [
        each for each in registrations.wrappers() if isinstance(each, DistributedDataParallel)
    ]
    trained = [
        each
        for each in wrappers
        if any(C.storage_id(weight) in stepped for weight in each._module_parameters)
    ]
    # An optimizer may step copies in float32, and then none holds the wrapper's own weights.
    trained = trained or [
        each for each in wrappers if not any(map(optimizers.holds, each._module_parameters))
    ]
    group = trained[0].process_group if trained else None
    ranks = group and torch.distributed.distributed_c10d._world.pg_group_ranks.get(group)
    if not group or not ranks or len(ranks) < 2:
        return []
    weights = [
        weight
        for each in trained
        if each.process_group is group
        for weight in each._module_parameters
        if weight.requires_grad
    ]
    return [(group.group_name, sorted(ranks)[:2], weights[:: len(weights) // most_weights + 1])]


@uncompiled
def own_findings(
    is_end: bool, storages: list[int], stepped_at: int, samples: list[str]
) -> list[Found]:
    step = None if is_end else Step(set(storages), stepped_at, samples)
    C.set_suspicion(False)
    is_left = modes.examine(step) | repeats.examine(step)
    C.set_suspicion(is_left)
    return found.take_all()
