"""Shows the call of a graph that Inductor has compiled to the observer, as one op."""

from typing import Any

from torchblame._extension import C
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.uncompiled import transparent


@wrapping
def _call_compiled_graph(original: Function) -> Function:
    @transparent
    def __call__(self: Any, inputs: Any) -> object:
        return C.run_compiled(original, self, inputs)

    return __call__


PATCHES = [
    Patch(
        "torch._inductor.output_code",
        "CompiledFxGraph.__call__",
        _call_compiled_graph,
        "blaming compiled calls",
    )
]
