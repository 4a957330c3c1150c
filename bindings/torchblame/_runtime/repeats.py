"""Finds data that repeats: workers that share a generator's state, and a sampler's same order."""

import copy
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torchblame._extension import C
from torchblame._introspect.generators import generators_of, state_of
from torchblame._runtime import found
from torchblame._runtime.found import Found, Step

_MAX_ORDER, _STEPS_TO_FORGET = 4096, 4


class Draws(NamedTuple):
    """The generators from which a worker has drawn for its first batch."""

    epoch: int  # The workers of one pass over a loader share this seed.
    worker: int
    streams: list[tuple[str, int, int]]  # Each has its name, its state before and its stream after.


def watch_draws(dataset: object, seed: int, worker: int) -> Callable[[], Draws]:
    """This is called before a batch is made, and its result afterwards."""
    generators = generators_of(dataset)
    before = {name: state_of(each) for name, each in generators.items()}

    def draws() -> Draws:
        states = ((name, before[name], state_of(each)) for name, each in generators.items())
        used = [
            (name, old.whole, new.stream) for name, old, new in states if old and new and old != new
        ]
        return Draws(seed - worker, worker, used)

    return draws


_latest_draws: list[Draws] = []


def compare_draws(draws: Draws, source: C.BatchSource) -> None:
    """A loader that is read without gradients is mostly one for validation."""
    for other in _latest_draws:
        shared = [each[0] for each in draws.streams if each in other.streams]
        if (
            shared
            and other.epoch == draws.epoch
            and other.worker != draws.worker
            and torch.is_grad_enabled()
        ):
            facts = {"code": "repeated_data", "form": "shared_generator", "holder": shared[0]}
            found.add(Found(facts, C.Site(), place=source.sample_line()))
    _latest_draws[:] = [draws]


@dataclass
class _Pass:
    """One pass over a sampler."""

    seed: tuple[object, object]
    site: C.Site
    order: list[str]  # This is emptied once it is known whether the pass trains.
    trained_seed: object  # The latest pass that has trained had this.
    steps: int = 0


_passes: "weakref.WeakKeyDictionary[object, _Pass]" = weakref.WeakKeyDictionary()


def note_pass(sampler: Any, indices: Iterator[int]) -> None:
    if not sampler.shuffle or type(indices).__name__ != "list_iterator":
        return
    earlier, seed = _passes.get(sampler), (sampler.seed, sampler.epoch)
    order = [str(each) for each in itertools.islice(copy.copy(indices), _MAX_ORDER)]
    _passes[sampler] = _Pass(seed, C.Site(), order, earlier and earlier.trained_seed)
    C.set_suspicion(True)


def _holds(order: list[str], samples: list[str]) -> bool:
    return len(samples) > 1 and f" {' '.join(samples)} " in f" {' '.join(order)} "


def examine(step: Step | None) -> bool:
    """A sampler for validation may well repeat itself. The result is true while one is in doubt."""
    in_doubt = [each for each in list(_passes.values()) if each.order]
    for each in in_doubt:
        each.steps += 1
        if step and _holds(each.order, step.samples):
            if each.trained_seed == each.seed:
                found.add(Found({"code": "repeated_data", "form": "same_order"}, each.site))
            each.trained_seed, each.order = each.seed, []
        elif step is None or each.steps >= _STEPS_TO_FORGET:
            each.order = []
    return any(each.order for each in in_doubt)
