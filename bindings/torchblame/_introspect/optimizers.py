"""The optimizers that have been made, or have taken a step, while watched."""

import weakref
from collections.abc import Iterator

from torch import Tensor
from torch.optim import Optimizer

_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
# These may be half built.
_made: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def note_made(optimizer: Optimizer) -> None:
    _made[id(optimizer)] = optimizer


def any_exists() -> bool:
    return bool(_optimizers or _made)


def remember(optimizer: Optimizer) -> None:
    if id(optimizer) not in _optimizers:
        _optimizers[id(optimizer)] = optimizer


def parameters() -> list[object]:
    groups = (group for each in list(_optimizers.values()) for group in each.param_groups)
    return [parameter for group in groups for parameter in group["params"]]


def all_parameters() -> list[object]:
    """This also has those of optimizers that have not stepped yet."""
    everyone = {**_made, **_optimizers}.values()
    groups = (group for each in everyone for group in vars(each).get("param_groups", ()))
    return [parameter for group in groups for parameter in group["params"]]


def state_of(optimizer: Optimizer) -> Iterator[tuple[object, str, Tensor]]:
    """Each tensor of its state, after its parameter and its key."""
    for parameter, entries in list(optimizer.state.items()):
        for key, value in list(entries.items()) if isinstance(entries, dict) else ():
            if isinstance(value, Tensor):
                yield parameter, key, value


def state() -> Iterator[tuple[object, str, Tensor]]:
    for optimizer in list(_optimizers.values()):
        yield from state_of(optimizer)
