"""The steps that are open on each thread."""

import threading
from typing import NamedTuple

from torch.nn import Module


class OpenStep(NamedTuple):
    owner: object
    model: Module | None
    batch: object
    outer_index: int | None
    opened_at: int


class _Steps(threading.local):
    def __init__(self) -> None:
        self.open: list[OpenStep] = []


steps = _Steps()


def current_batch() -> object:
    """The innermost batch that was given, or None."""
    return next((each.batch for each in reversed(steps.open) if each.batch is not None), None)


def current_models() -> list[Module]:
    return [each.model for each in steps.open if each.model is not None]
