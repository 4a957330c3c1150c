"""What the steps that are open in the running task were given."""

from typing import NamedTuple

from torch.nn import Module

from torchblame._extension import C


class StepContext(NamedTuple):
    model: Module | None
    batch: object


def current_batch() -> object:
    """The innermost batch that was given, or None."""
    return next((each.batch for each in reversed(C.open_steps()) if each.batch is not None), None)


def current_models() -> list[Module]:
    return [each.model for each in C.open_steps() if each.model is not None]
