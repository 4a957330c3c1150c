"""Keeps Dynamo out of our functions, without importing it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
_eval_frame: Any = torch._C._dynamo.eval_frame


def _skipping(function: _Function, callees: str) -> _Function:
    action = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(action.SKIP, getattr(action, callees))
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def uncompiled(function: _Function) -> _Function:
    """Neither the function nor what it calls is compiled when it runs under ``torch.compile``."""
    return _skipping(function, "SKIP")


def transparent(function: _Function) -> _Function:
    """The function is not compiled, but the program's code that it calls still is."""
    return _skipping(function, "DEFAULT")
