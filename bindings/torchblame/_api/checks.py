"""`check`, `check_finite` and `flush`."""

from typing import Literal

import torch
from torch.compiler import is_compiling

from torchblame._compile import ops
from torchblame._compile.site import traced_site
from torchblame._extension import C
from torchblame._util.uncompiled import uncompiled

OnFail = Literal["raise", "trap", "warn"]

_ON_FAIL = ("raise", "trap", "warn")  # In the order of the C++ enum.


def on_fail_index(message: str, on_fail: OnFail) -> int:
    if not isinstance(message, str):
        raise TypeError(f"message must be a str, got {type(message).__name__}")
    if on_fail not in _ON_FAIL:
        raise ValueError(f'on_fail must be "raise", "trap" or "warn", got {on_fail!r}')
    return _ON_FAIL.index(on_fail)


def check(cond: torch.Tensor, message: str = "", on_fail: OnFail = "raise") -> None:
    """Checks that every element of a bool tensor holds. An empty tensor passes.

    On the CPU a failure raises `CheckError` at once. On CUDA this does not wait: the failure is
    raised by a later check, ``backward``, optimizer step, scope exit or `flush`.

    Args:
        on_fail: ``"raise"`` leaves the GPU usable; ``"trap"`` also stops the work queued on it,
            which ends its context; ``"warn"`` emits an `AnomalyWarning` and goes on.
    """
    if not isinstance(cond, torch.Tensor):
        raise TypeError(f"check expects a bool tensor, got {type(cond).__name__}")
    index = on_fail_index(message, on_fail)
    if not is_compiling():
        C.check(cond, message, index, None)
    elif cond.dtype != torch.bool:
        raise TypeError(f"check expects a bool tensor, got {cond.dtype}")
    else:
        ops.check(cond, message, index, traced_site())


def check_finite(tensor: torch.Tensor) -> None:
    """Declares that a tensor matters: a NaN or Inf in it is an alarm, even outside any scope.

    On a GPU this waits, as it needs to know where the value was born.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"check_finite expects a tensor, got {type(tensor).__name__}")
    if is_compiling():
        ops.check_finite(tensor, traced_site())
    else:
        C.check_finite(tensor, None)


@uncompiled
def flush() -> None:
    """Waits for pending checks. Raises the first that failed, or an alarm that is still due."""
    C.flush()
