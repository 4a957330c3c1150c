"""Reads what failed from the finished frames of torch's Python code."""

from collections.abc import Sequence
from types import FrameType

from torch import Tensor, nn

from torchblame._introspect.frames import TORCH

LayerCall = tuple[str, dict[str, object]]

_FUNCTIONS = {
    "embedding": ("aten::embedding", {"weight": "weight", "indices": "input"}),
    **{
        name: (
            "aten::nll_loss",
            {"self": "input", "target": "target", "ignore_index": "ignore_index"},
        )
        for name in ("cross_entropy", "nll_loss")
    },
    **{
        name: (f"aten::{name}", {"input": "input", "weight": "weight"})
        for name in ("batch_norm", "group_norm", "layer_norm", "rms_norm")
    },
}


def layer_call(frame: FrameType) -> LayerCall | None:
    """The op and arguments of a layer of ``torch.nn``, which is known without watching any op."""
    code = frame.f_code
    if not code.co_filename.startswith(TORCH + "nn/"):
        return None
    values = frame.f_locals
    if code.co_filename.endswith("functional.py"):
        if code.co_name in _FUNCTIONS:
            op, names = _FUNCTIONS[code.co_name]
            return op, {argument: values.get(local) for argument, local in names.items()}
        arguments = code.co_varnames[: code.co_argcount]
        return code.co_name, {name: values.get(name) for name in arguments}
    layer, given = values.get("self"), values.get("input")
    if isinstance(layer, nn.Linear):
        return "aten::linear", {"input": given, "weight": layer._parameters.get("weight")}
    if isinstance(layer, nn.modules.conv._ConvNd):
        return "aten::convolution", {
            "input": given,
            "weight": layer._parameters.get("weight"),
            "groups": layer.groups,
            "transposed": layer.transposed,
        }
    return None


def rejected_tensors(frames: Sequence[FrameType], message: str) -> list[object]:
    """The tensors whose values a check in torch's Python code has found invalid."""
    code = frames[-1].f_code
    if not code.co_filename.startswith(TORCH):
        return []
    if code.co_filename.startswith(TORCH + "distributions/") and "invalid values" in message:
        return [frames[-1].f_locals.get("value")]
    if "non-finite" in message:  # clip_grad_norm_(error_if_nonfinite=True)
        return [each for each in frames[-1].f_locals.values() if isinstance(each, Tensor)]
    return []
