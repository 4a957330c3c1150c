"""The findings that only the program's objects show, on their way to the surveyor."""

from typing import Any, NamedTuple

from torchblame._extension import C


class Found(NamedTuple):
    facts: dict[str, Any]  # These are fields of `FindingFacts` in exceptions/report/finding.h.
    line: C.Site | None
    effect: C.Site | None = None
    place: dict[str, Any] | None = None  # This stands for a line that has run in another process.


class Step(NamedTuple):
    """An optimizer is about to step."""

    storages: set[int]  # These are of its weights that have gradients.
    stepped_at: int  # Its last step was at this tick.
    samples: list[str]


_waiting: list[Found] = []


def add(found: Found) -> None:
    _waiting.append(found)
    C.set_suspicion(True)


def take_all() -> list[Found]:
    return [_waiting.pop(0) for _ in range(len(_waiting))]
