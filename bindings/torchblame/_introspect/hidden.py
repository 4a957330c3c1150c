"""Finds the weights that a module keeps where ``parameters()`` does not look."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module, Parameter

from torchblame._extension import C
from torchblame._introspect import heap, optimizers
from torchblame._introspect.modules import (
    class_names,
    descendants,
    own_tensors,
    path_and_root,
    state_of,
    with_descendants,
)

_MAX_ITEMS = 1024
_MAX_DEPTH = 3
_HOLDERS = (dict, list, tuple, Tensor)
_MODULES_OWN = frozenset(vars(Module()))


class Hiding(NamedTuple):
    storage: int
    name: str
    holder: str
    holder_type: str
    owner: list[str]


def _weights_in(value: object, path: str, depth: int = 0) -> Iterator[tuple[str, Parameter]]:
    kind = type(value)
    if depth > 0 and isinstance(value, Parameter):
        yield path, value
    # A module that has been put into evaluation mode is a teacher or a judge, hidden on purpose.
    elif depth > 0 and isinstance(value, Module) and vars(value).get("training"):
        for inner, module in descendants(value).values():
            for name, weight in own_tensors(module, "_parameters"):
                if isinstance(weight, Parameter):
                    yield ".".join((path, *inner, name)), weight
    elif depth < _MAX_DEPTH and issubclass(kind, dict | list | tuple):
        base: Any = next(each for each in (dict, list, tuple) if issubclass(kind, each))
        items = base.items(value) if issubclass(kind, dict) else enumerate(base.__iter__(value))
        for key, item in list(itertools.islice(items, _MAX_ITEMS)):
            label = repr(key) if type(key) in (int, str) else "..."
            yield from _weights_in(item, f"{path}[{label}]", depth + 1)


def _weights_of_attribute(value: object) -> Iterator[tuple[str, Parameter]]:
    if type(value) is Tensor:  # `nn.Parameter(x).cuda()` is a plain tensor.
        node = None if value._is_view() else value.grad_fn
        if node is not None and node.name() == "ToCopyBackward0":
            source = getattr(node.next_functions[0][0], "variable", None)
            yield from _weights_in(source, "", 1)
    # A list of one module is the usual way to keep that out of `state_dict`.
    elif not (isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], Module)):
        yield from _weights_in(value, "")


def _are_in_trained_models(storages: set[int], optimised: set[int]) -> bool:
    """True for the frozen trunk of a linear probe, which is not worth a search of the heap."""
    for module in heap.found_so_far():
        weights = [each for each in state_of([module])[0] if isinstance(each, Parameter)]
        if not optimised.isdisjoint(map(id, weights)):
            storages = storages.difference(map(C.storage_id, weights))
    return not storages


def hidden_among(storages: set[int]) -> Iterator[Hiding]:
    """The weights with these storages that are hidden in a model which is being trained."""
    optimised = set(map(id, optimizers.all_parameters()))
    if _are_in_trained_models(storages, optimised):
        return
    heap.search(min(storages))  # A LightningModule, for one, need never have been called.
    for module in with_descendants(heap.found_so_far()):
        for attribute, value in list(vars(module).items()):
            inside = () if attribute in _MODULES_OWN else _weights_of_attribute(value)
            found = [(name, each) for name, each in inside if C.storage_id(each) in storages]
            if not found:
                continue
            path, root = path_and_root(module)
            registered = set(map(id, state_of([root])[0]))
            if registered.isdisjoint(optimised):
                continue
            holder = ".".join((*path, attribute))
            kind = next(each.__name__ for each in _HOLDERS if isinstance(value, each))
            for name, weight in found:
                if id(weight) not in registered:
                    yield Hiding(
                        C.storage_id(weight), holder + name, holder, kind, class_names(module)
                    )
