"""Looks at values inside compiled and exported code, as well as in eager code."""

from collections.abc import Callable as _Callable
from typing import Any as _Any

import torch as _torch

from torchblame._compile import callbacks as _callbacks
from torchblame._compile import ops as _ops
from torchblame._compile import site as _site

__all__ = ["callback", "print"]


def print(x: _torch.Tensor) -> None:
    """Writes ``file:line: shape, dtype, values`` to stdout, on every call and in program order."""
    if not isinstance(x, _torch.Tensor):
        raise TypeError(f"debug.print expects a tensor, got {type(x).__name__}")
    if _torch.compiler.is_compiling():
        _ops.callback(_callbacks.PRINT, [x], [], [], _site.traced_site())
    else:
        _callbacks.call(_callbacks.print_tensor, [x], _site.live_site())


def callback(fn: _Callable[..., object], *args: object) -> None:
    """Calls ``fn("file:line", *args)`` on every call and in program order.

    In compiled code ``fn`` gets copies of the real tensors, and the run-time values of sizes.
    """
    if not callable(fn):
        raise TypeError(f"debug.callback expects a callable first, got {type(fn).__name__}")
    if not _torch.compiler.is_compiling():
        _callbacks.call(fn, args, _site.live_site())
        return
    lists: dict[str, list[_Any]] = {"tensors": [], "integers": [], "reals": []}
    template = _callbacks.split(args, lists)
    if _torch.compiler.is_dynamo_compiling():
        key = _callbacks.register_traced()
    else:
        key = _callbacks.register(fn, template)
    _ops.callback(key, lists["tensors"], lists["integers"], lists["reals"], _site.traced_site())
