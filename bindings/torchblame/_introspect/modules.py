"""Names modules and their tensors, with no help from the program."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect import heap
from torchblame._introspect.current_step import current_models

WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_export_root"}
WRAPPERS = {"DistributedDataParallel", "DataParallel"}

Path = tuple[str, ...]


def _registered(module: Module, table: str) -> list[tuple[str, object]]:
    # Not the public iterators: they can be overridden, and fail on a module that is half built.
    entries = vars(module).get(table)
    return (
        [] if entries is None else [item for item in list(entries.items()) if item[1] is not None]
    )


def _children(module: Module) -> Iterator[tuple[Path, Module]]:
    is_wrapper = any(cls.__name__ in WRAPPERS for cls in type(module).__mro__)
    for name, child in _registered(module, "_modules"):
        if isinstance(child, Module):
            yield () if name in WRAPPED or (is_wrapper and name == "module") else (name,), child


def descendants(root: Module) -> dict[int, tuple[Path, Module]]:
    """By id, each with its first path, which is the one that `named_modules` gives."""
    found: dict[int, tuple[Path, Module]] = {}
    pending: list[tuple[Path, Module]] = [((), root)]
    while pending:
        path, module = pending.pop()
        if id(module) not in found:
            found[id(module)] = path, module
            pending += [(path + name, child) for name, child in _children(module)][::-1]
    return found


def with_descendants(modules: Iterable[Module]) -> list[Module]:
    found: dict[int, Module] = {}
    pending: list[object] = list(modules)
    while pending:
        module = pending.pop()
        if id(module) not in found and isinstance(module, Module):
            found[id(module)] = module
            pending += vars(module).get("_modules", {}).values()
    return list(found.values())


def _path_in_outermost_owner(module: Module, candidates: Iterable[Module]) -> tuple[Path, Module]:
    parents: dict[int, list[Module]] = {}
    for parent in candidates:
        for _, child in _registered(parent, "_modules"):
            parents.setdefault(id(child), []).append(parent)
    owners, pending = {}, [module]
    while pending:
        owner = pending.pop()
        if id(owner) not in owners:
            owners[id(owner)] = owner
            pending += parents.get(id(owner), [])
    roots = [owner for owner in owners.values() if id(owner) not in parents] or [module]
    root, tree = max(((root, descendants(root)) for root in roots), key=lambda each: len(each[1]))
    return tree[id(module)][0], root


def path_and_root(module: Module, may_search: bool = True) -> tuple[Path, Module]:
    for model in current_models():  # The program has said what the root is.
        if within := descendants(model).get(id(module)):
            return within[0], model
    if may_search and not heap.has_seen(module):
        heap.search()
    return _path_in_outermost_owner(module, with_descendants(heap.found_so_far()))


def names_along(calls: Sequence[Module], may_search: bool = True) -> list[str | None]:
    """The dotted name of each module in a chain of calls; None for one that nothing owns."""
    names: list[str | None] = []
    named: list[tuple[Path, Module]] = []
    for module in calls:
        # A module that is registered twice has the name under which its caller knows it.
        for outer_path, outer in reversed(named):
            if within := descendants(outer).get(id(module)):
                path = outer_path + within[0]
                break
        else:
            path, root = path_and_root(module, may_search)
            if root is module and named and not vars(module).get("_modules"):
                names.append(None)  # Made on the spot, or kept in a plain list.
                continue
            named.append(((), root))
        named.append((path, module))
        names.append(".".join(path))
    return names


def class_names(module: Module) -> list[str]:
    return [cls.__qualname__ for cls in type(module).__mro__ if cls not in Module.__mro__]


def own_tensors(module: Module, table: str) -> list[tuple[str, Tensor]]:
    """A module's own ``_parameters`` or ``_buffers``."""
    return [(name, each) for name, each in _registered(module, table) if isinstance(each, Tensor)]


def state_of(modules: Iterable[Module]) -> tuple[list[object], list[object]]:
    """The parameters and the buffers of some modules and all that they own."""
    parameters: list[object] = []
    buffers: list[object] = []
    for module in with_descendants(modules):
        parameters += (each for _, each in _registered(module, "_parameters"))
        buffers += (each for _, each in _registered(module, "_buffers"))
    return parameters, buffers


def _plain_attributes(module: Module) -> list[tuple[str, Tensor]]:
    return [item for item in list(vars(module).items()) if issubclass(type(item[1]), Tensor)]


def _owner_of(storage: int) -> tuple[Module, str, str] | None:
    modules = with_descendants([*heap.found_so_far(), *current_models()])
    for role, table in (("parameter", "_parameters"), ("buffer", "_buffers"), ("attribute", "")):
        for module in modules:
            for name, tensor in own_tensors(module, table) if table else _plain_attributes(module):
                if C.storage_id(tensor) == storage:
                    return module, role, name
    return None


def name_storage(storage: int, may_search: bool = True) -> dict[str, object] | None:
    """The `Name` of the storage of a module's parameter, buffer or plain attribute."""
    found = _owner_of(storage)
    if found is None and may_search and heap.search(storage):
        found = _owner_of(storage)
    if found is None:
        return None
    module, role, name = found
    return {
        "role": role,
        "path": ".".join((*path_and_root(module)[0], name)),
        "is_in_checkpoints": name not in vars(module).get("_non_persistent_buffers_set", ()),
    }
