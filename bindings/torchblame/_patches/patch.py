"""Describes patches. The extension puts them in place, where Ctrl-C cannot come between."""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torchblame._extension import C
from torchblame._util.imports import ImportWatcher
from torchblame._util.uncompiled import uncompiled

Function = Callable[..., Any]


def wrapping(make: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda original: functools.wraps(original)(make(original))


class Patch(NamedTuple):
    """Replaces the attribute at a dotted ``path`` in ``module``, once that has been imported."""

    module: str
    path: str
    make: Callable[[Any], object]
    feature: str  # The warning names this if the attribute is missing.


class Patches:
    """Patches that are in place for as long as anyone holds their `group`."""

    def __init__(self, patches: Iterable[Patch]) -> None:
        self._waiting = list(patches)
        late = {patch.module for patch in self._waiting if patch.module not in sys.modules}
        self._group = C.PatchGroup(ImportWatcher(late, self._add_imported) if late else None)

    def add(self, owner: object, name: str, make: Callable[[Any], object]) -> None:
        self._group.add(owner, name, make)

    def group(self) -> C.PatchGroup:
        self._add_imported()
        return self._group

    @uncompiled
    def _add_imported(self, _: object = None) -> None:
        for patch in self._waiting:
            if patch.module in sys.modules and self._add(patch, sys.modules[patch.module]):
                self._waiting = [each for each in self._waiting if each is not patch]

    def _add(self, patch: Patch, module: object) -> bool:
        """False if the module is still being imported, and may yet define the attribute."""
        *parents, name = patch.path.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            getattr(owner, name)
        except AttributeError:
            if getattr(getattr(module, "__spec__", None), "_initializing", False):
                return False
            warnings.warn(
                f"there is no {patch.module}.{patch.path} here, so torchblame does without "
                f"{patch.feature}",
                RuntimeWarning,
                stacklevel=2,
            )
        else:
            self.add(owner, name, patch.make)
        return True
