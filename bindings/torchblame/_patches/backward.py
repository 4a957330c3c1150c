"""Lets the extension see each call of ``backward`` and ``grad``."""

import functools
from typing import Any

from torchblame._extension import C
from torchblame._patches.patch import Patch


def _engine(original: Any) -> object:
    engine = type("Engine", (type(original),), {})()  # The compiler knows the engine by its type.
    engine.run_backward = functools.partial(C.run_backward, original.run_backward)
    return engine


PATCHES = [Patch("torch.autograd", "Variable._execution_engine", _engine, "alarms in backward")]
