"""One replaced attribute of torch's."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def wrapping(make: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda original: functools.wraps(original)(make(original))


class Patch:
    """Replaces the attribute at a dotted path. If this torch lacks it, one feature is off."""

    def __init__(self, path: str, make: Callable[[Any], object], feature: str) -> None:
        self._path, self._make, self._feature = path, make, feature
        self._owner: object = None
        self._original: object = None
        self._replacement: object = None
        self._applied = False
        self._missing = False

    def apply(self) -> None:
        if self._missing:
            return
        *parents, name = self._path.split(".")
        try:
            self._owner = functools.reduce(getattr, parents[1:], torch)
            original = getattr(self._owner, name)
            # The flag alone would not do: Ctrl-C can come between setting it and the attribute.
            if original is not self._original:
                if self._applied:
                    return
                self._original, self._replacement = original, self._make(original)
        except AttributeError:
            self._missing = True
            warnings.warn(
                f"this torch has no {self._path}, so torchblame does without {self._feature}",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        self._applied = True
        setattr(self._owner, name, self._replacement)

    def undo(self) -> None:
        name = self._path.rpartition(".")[2]
        # If another library has wrapped ours, it stays. It does nothing while nobody watches.
        if self._applied and getattr(self._owner, name) is self._replacement:
            setattr(self._owner, name, self._original)
            self._applied = False
