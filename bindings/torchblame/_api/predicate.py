"""`predicate`: an elementwise check written in C++."""

import json

import torch
from torch.compiler import is_compiling

from torchblame._api.checks import OnFail, on_fail_index
from torchblame._compile import ops
from torchblame._compile.site import traced_site


def _require_scalar(name: str, value: object) -> None:
    if not isinstance(value, bool | int | float | torch.SymInt | torch.SymFloat):
        raise TypeError(
            f"keyword {name!r} must be a bool, an int or a float, got {type(value).__name__}"
        )
    if type(value) is int and not is_compiling() and not -(2**63) <= value < 2**63:
        raise ValueError(f"keyword {name!r} does not fit in 64 bits")


class predicate:
    """An elementwise check, compiled at first use and cached on disk.

    ``source`` defines a C++ function template that returns whether one element is fine. Its
    parameters that are named in ``defaults`` are keywords; the others take the tensors.

    >>> in_range = torchblame.predicate(
    ...     "template <typename T> bool in_range(T x, T low, T high)"
    ...     "{ return low <= x && x <= high; }", low=0.0, high=1.0)
    >>> in_range(probabilities, high=0.5)
    """

    __module__ = "torchblame"

    def __init__(self, source: str, /, **defaults: float) -> None:
        if not isinstance(source, str):
            raise TypeError(f"source must be a str, got {type(source).__name__}")
        for name, value in defaults.items():
            if name in ("message", "on_fail"):
                raise ValueError(f"{name!r} cannot be a keyword: calls use it as check() does")
            _require_scalar(name, value)
        # As text, so that an exported program carries it.
        self._definition = json.dumps([source.removeprefix("\ufeff"), list(defaults.items())])
        ops.native_predicate(self._definition)

    def __call__(
        self,
        *tensors: torch.Tensor,
        message: str = "",
        on_fail: OnFail = "raise",
        **keywords: float,
    ) -> None:
        """Checks 1 to 8 tensors, which broadcast. A failure is delivered as one of `check`."""
        if not 1 <= len(tensors) <= 8:
            raise TypeError(f"a predicate takes 1 to 8 tensors, got {len(tensors)}")
        for tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(
                    f"a predicate takes tensors, got {type(tensor).__name__}; a number is passed "
                    "as a keyword that was declared with a default"
                )
        for name, value in keywords.items():
            _require_scalar(name, value)
        index = on_fail_index(message, on_fail)
        if not is_compiling():
            native = ops.native_predicate(self._definition)
            native(tensors, list(keywords.items()), message, index, None)
            return
        names = ""
        integers: list[float] = []
        reals: list[float] = []
        for name, value in keywords.items():
            if isinstance(value, float | torch.SymFloat):
                names += f"float:{name} "
                reals.append(value)
            else:
                names += f"bool:{name} " if isinstance(value, bool) else f"int:{name} "
                integers.append(value + 0)
        ops.predicate(
            list(tensors), self._definition, names, integers, reals, message, index, traced_site()
        )
