"""Lets the extension hear of each replay of a CUDA graph, which runs no op."""

from torchblame._extension import C
from torchblame._patches.ignoring import ignored
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._util.uncompiled import transparent


@wrapping
def _replay(original: Function) -> Function:
    @transparent
    def replay(*args: object, **kwargs: object) -> object:
        result = original(*args, **kwargs)
        C.after_replay()
        return result

    return replay


PATCHES = [
    Patch("torch.cuda", "CUDAGraph.replay", _replay, "alarms in replays"),
    # Its warm-up passes uninitialised memory as gradients.
    *(
        Patch(module, "make_graphed_callables", ignored, "knowing of its warm-up")
        for module in ("torch.cuda", "torch.cuda.graphs")
    ),
]
