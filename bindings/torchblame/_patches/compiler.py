"""Shows the call of a graph that Inductor has compiled to the observer, as one op."""

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torchblame._extension import C
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.imports import when_imported
from torchblame._util.uncompiled import transparent


@wrapping
def _call_compiled_graph(original: Function) -> Function:
    @transparent
    def __call__(self: Any, inputs: Any) -> object:
        return C.run_compiled(original, self, inputs, self.mutated_input_idxs)

    return __call__


_PATCH = Patch(
    "torch._inductor.output_code.CompiledFxGraph.__call__",
    _call_compiled_graph,
    "blaming compiled calls",
)


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Patches Inductor now or as it is imported, which takes too long to be done for it."""

    def apply(module: ModuleType) -> None:
        # Its package gets the attribute only after this, as the import's last act.
        vars(sys.modules["torch._inductor"]).setdefault("output_code", module)
        _PATCH.apply()

    hook = when_imported("torch._inductor.output_code", apply)
    yield
    hook.cancel()
    _PATCH.undo()
