"""The search of the heap for modules.

It takes tens of milliseconds for each million objects, so it is made at most once for a report,
and only for what no earlier search has answered.
"""

import sys
import traceback
import weakref
from collections.abc import Iterable

from torch.nn import Module
from torch.utils.data import get_worker_info

from torchblame._extension import C

_MAX_MISSES = 4096


class _Searches:
    def __init__(self) -> None:
        self.found: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self.made_for = -1  # The latest was made after this many reports.
        # An address stands for a storage only while that lives.
        self.in_vain: dict[tuple[int, str], C.WeakStorage] = {}


_searches = _Searches()


def found_so_far() -> list[Module]:
    """The living modules that a search has found or that have been called while watched."""
    return [*_searches.found.values(), *C.known_modules()]


def has_seen(module: Module) -> bool:
    """True if it existed at the latest search, which has then found its owners too."""
    return id(module) in _searches.found


def adopt(modules: Iterable[Module]) -> None:
    """Takes what another search has found, in place of a search for the report under way."""
    _searches.made_for = C.reports_made()
    _searches.found.update({id(module): module for module in modules})


def _all_modules() -> list[Module]:
    variables = [C.variables_of(frame) for frame, _ in traceback.walk_stack(sys._getframe())]
    return C.instances_of(Module, [sys.modules, *variables])


def search(storage: int | None = None, sought: str = "owner") -> bool:
    """Searches, unless that cannot help. What a storage lacks is not looked for a second time."""
    # A worker describes a birth in each batch, long before anyone knows whether it does harm.
    if get_worker_info() is not None:
        return False
    if storage is not None:
        if (earlier := _searches.in_vain.get((storage, sought))) and earlier.is_alive():
            return False
        if len(_searches.in_vain) == _MAX_MISSES:
            _searches.in_vain.clear()
        _searches.in_vain[storage, sought] = C.WeakStorage(storage)
    if _searches.made_for == C.reports_made():
        return False
    adopt(_all_modules())
    return True
