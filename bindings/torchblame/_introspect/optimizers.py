"""The optimizers that have been made, or have taken a step, while watched."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from torchblame._extension import C

_optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
# These may be half built.
_made: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


class _Places:
    """Where each weight lies in the groups of its optimizer. It keeps neither alive."""

    def __init__(self) -> None:
        self.by_weight: dict[int, tuple[int, int, int]] = {}
        self.made_in: int | None = None  # The process had begun this many backward calls.


_places = _Places()


def note_made(optimizer: Optimizer) -> None:
    _made[id(optimizer)] = optimizer
    _places.made_in = None


def any_exists() -> bool:
    return bool(_optimizers or _made)


def remember(optimizer: Optimizer) -> None:
    if id(optimizer) not in _optimizers:
        _optimizers[id(optimizer)] = optimizer
        _places.made_in = None


# A wrapper may have no groups, or groups of anything.
def _as_sequence(value: object) -> Sequence[Any]:
    return value if isinstance(value, Sequence) else ()


def _own_groups(optimizer: Optimizer) -> Sequence[object]:
    return _as_sequence(vars(optimizer).get("param_groups"))


def _weights_in(group: object) -> Sequence[object]:
    return _as_sequence(group.get("params")) if isinstance(group, Mapping) else ()


def parameters() -> list[object]:
    groups = (getattr(each, "param_groups", None) for each in list(_optimizers.values()))
    return [
        weight for each in groups for group in _as_sequence(each) for weight in _weights_in(group)
    ]


def all_parameters() -> list[object]:
    """This also has those of optimizers that have not stepped yet."""
    groups = (group for each in {**_made, **_optimizers}.values() for group in _own_groups(each))
    return [weight for group in groups for weight in _weights_in(group)]


def holds(weight: object) -> bool:
    """Whether any optimizer has it. They are listed at most once between two backward calls."""
    if _places.made_in != C.backward_calls():
        _places.made_in = C.backward_calls()
        _places.by_weight = {
            id(each): (key, number, position)
            for key, optimizer in {**_made, **_optimizers}.items()
            for number, group in enumerate(_own_groups(optimizer))
            for position, each in enumerate(_weights_in(group))
        }
    key, number, position = _places.by_weight.get(id(weight), (0, 0, 0))
    optimizer = _made.get(key, _optimizers.get(key))
    groups = () if optimizer is None else _own_groups(optimizer)[number : number + 1]
    return any(
        each is weight for group in groups for each in _weights_in(group)[position : position + 1]
    )


def state_of(optimizer: Optimizer) -> Iterator[tuple[object, str, Tensor]]:
    """Each tensor of its state, after its parameter and its key."""
    state = getattr(optimizer, "state", None)
    for parameter, entries in list(state.items()) if isinstance(state, Mapping) else ():
        for key, value in list(entries.items()) if isinstance(entries, dict) else ():
            if isinstance(value, Tensor):
                yield parameter, key, value


def state() -> Iterator[tuple[object, str, Tensor]]:
    for optimizer in list(_optimizers.values()):
        yield from state_of(optimizer)
