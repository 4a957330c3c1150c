"""Shows the observer each graph of Inductor's as one op, and hides its timing of kernels."""

from typing import Any

from torchblame._extension import C
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.uncompiled import transparent


@wrapping
def _call_compiled_graph(original: Function) -> Function:
    @transparent
    def __call__(self: Any, inputs: Any) -> object:
        return C.run_compiled(original, self, inputs, self.mutated_input_idxs)

    return __call__


@wrapping
def _unobserved(original: Function) -> Function:
    @transparent
    def benchmark(*args: object, **kwargs: object) -> object:
        return C.run_unobserved(original, *args, **kwargs)

    return benchmark


# Our scans would slow only torch's own kernels, and unwatched runs reuse Inductor's choice.
_TIMERS = [
    "Benchmarker.benchmark",
    "TritonBenchmarker.benchmark_gpu",
    "InductorBenchmarker.benchmark_gpu",
]

PATCHES = [
    *(
        Patch("torch._inductor.runtime.benchmarking", each, _unobserved, "fair timing")
        for each in _TIMERS
    ),
    Patch(
        "torch._inductor.output_code",
        "CompiledFxGraph.__call__",
        _call_compiled_graph,
        "blaming compiled calls",
    ),
]
