"""Remembers where modules were built or wrapped, and where an optimizer's weights were replaced."""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect import optimizers
from torchblame._introspect.modules import own_tensors, state_of


@dataclass
class _Record:
    module: "weakref.ref[Module]"
    construction: C.Site | None = None
    wrapping: C.Site | None = None
    replaced: dict[str, C.Site] = field(default_factory=dict)


# These go by address, as a module need not be hashable.
_records: dict[int, _Record] = {}
_with_replacements: set[int] = set()

# torch's wrappers keep the model under one of these names.
_WRAPPED = ("module", "_orig_mod")
_MAX_DEPTH = 32


def _record_of(module: Module) -> _Record:
    key = id(module)

    def forget(_: object) -> None:
        _records.pop(key, None)
        _with_replacements.discard(key)

    if key not in _records:
        _records[key] = _Record(weakref.ref(module, forget))
    return _records[key]


def _weights_at(module: Module, name: str) -> list[Tensor]:
    own, child = (vars(module).get(table, {}).get(name) for table in ("_parameters", "_modules"))
    weights = state_of([child])[0] if isinstance(child, Module) else [own]
    return [each for each in weights if isinstance(each, Tensor)]


def note_registration(module: Module, name: str, value: object) -> None:
    """A parameter or a submodule is about to be stored under ``name``."""
    record = _records.get(id(module))
    if isinstance(value, Tensor) and not (record and record.construction):
        record = _record_of(module)
        record.construction = C.Site()
    if name in _WRAPPED and isinstance(value, Module):
        _record_of(module).wrapping = C.Site()
    if record and name in record.replaced:
        record.replaced[name] = C.Site()
    elif (
        optimizers.any_exists()
        and any(map(optimizers.holds, _weights_at(module, name)))
        and not optimizers.holds(value)
    ):
        _record_of(module).replaced[name] = C.Site()
        _with_replacements.add(id(module))
        C.look_again()


def construction_of(module: Module) -> C.Site | None:
    record = _records.get(id(module))
    return record.construction if record else None


def wrappers() -> list[Module]:
    """The living modules that wrap another, oldest first."""
    living = (each.module() for each in list(_records.values()) if each.wrapping)
    return [each for each in living if each is not None]


def _paths_below(module: Module, path: str) -> Iterator[str]:
    yield from (f"{path}.{name}" for name, _ in own_tensors(module, "_parameters"))
    for name, child in vars(module).get("_modules", {}).items():
        if isinstance(child, Module) and path.count(".") < _MAX_DEPTH:
            yield from _paths_below(child, f"{path}.{name}")


def wrapping_of(name: str, keys: Sequence[str]) -> C.Site | None:
    """The line that has put a living model with these keys under ``name``, if only one has."""
    tails = {key[key.index(name + ".") :] for key in keys if name + "." in key}
    sites = []
    for record in [each for each in list(_records.values()) if each.wrapping]:
        wrapper = record.module()
        inner = None if wrapper is None else vars(wrapper).get("_modules", {}).get(name)
        if inner is not None and (paths := set(_paths_below(inner, name))) and paths <= tails:
            sites.append(record.wrapping)
    return sites[0] if len(sites) == 1 else None


def replacements() -> Iterator[tuple[C.Site, list[Tensor]]]:
    """Each assignment over weights of an optimizer, with those there now that none holds."""
    held = set(map(id, optimizers.all_parameters())) if _with_replacements else set()
    for record in filter(None, map(_records.get, list(_with_replacements))):
        if (module := record.module()) is not None:
            for name, site in list(record.replaced.items()):
                yield site, [each for each in _weights_at(module, name) if id(each) not in held]
