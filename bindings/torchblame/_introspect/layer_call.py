"""Reads what failed from the finished frames of torch's Python code."""

import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn

from torchblame._extension import C
from torchblame._introspect.callee import TORCH


class LayerCall(NamedTuple):
    op: str
    arguments: Mapping[str, object]
    disagreement: str | None = None  # If it is known, this names a `Property`.


_MAX_HELPERS = 8
_FORWARD_STEPS = {"forward", "_conv_forward", "_check_input_dim", "check_input"}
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


def _call_of_layer(values: Mapping[str, object]) -> LayerCall | None:
    layer, given = values.get("self"), values.get("input")
    if not isinstance(layer, nn.Module):
        return None
    arguments: dict[str, object] = {"input": given, "weight": layer._parameters.get("weight")}
    if isinstance(layer, nn.Linear):
        return LayerCall("aten::linear", arguments)
    if isinstance(layer, nn.modules.conv._ConvNd):
        settings = {"groups": layer.groups, "transposed": layer.transposed}
        return LayerCall("aten::convolution", {**arguments, **settings})
    return LayerCall(type(layer).__name__, {"input": given})


def layer_call(frame: FrameType, message: str) -> LayerCall | None:
    """What torch's Python code was working on, which is known without watching any op."""
    code = frame.f_code
    file = code.co_filename.removeprefix(TORCH)
    if file == code.co_filename:
        return None
    values = frame.f_locals
    if file == "nn/functional.py":
        if code.co_name in _FUNCTIONS:
            op, names = _FUNCTIONS[code.co_name]
            return LayerCall(op, {argument: values.get(local) for argument, local in names.items()})
        arguments = code.co_varnames[: code.co_argcount]
        return LayerCall(code.co_name, {name: values.get(name) for name in arguments})
    if file.startswith("nn/") and code.co_name in _FORWARD_STEPS:
        return _call_of_layer(values)
    if file.startswith("distributions/") and "invalid values" in message:
        return LayerCall("distribution", {str(values.get("param", "value")): values.get("value")})
    if file == "amp/grad_scaler.py" and "FP16" in message:
        return LayerCall("unscale_", {"parameter": values.get("param")}, "dtype")
    return None


def _tensor_behind(value: object) -> object:
    """An array that ``numpy()`` has returned, and any view of it, refers to its tensor."""
    numpy = sys.modules.get("numpy")
    while numpy and type(value) is numpy.ndarray:
        value = getattr(value, "base", None)
    return value


def rejected_tensors(finished: Sequence[FrameType], message: str) -> list[object]:
    """The tensors whose values a check in Python code, torch's or not, may have refused."""
    file = finished[-1].f_code.co_filename
    if file.startswith(TORCH + "distributions/") and "invalid values" in message:
        return [finished[-1].f_locals.get("value")]
    if not C.mentions_non_finite(message):
        return []
    # The check is often made in a helper, on a copy.
    for frame in reversed(finished[-_MAX_HELPERS:]):
        is_script = frame.f_code.co_name == "<module>"
        values = [] if is_script else map(_tensor_behind, C.variables_of(frame).values())
        if tensors := [each for each in values if issubclass(type(each), Tensor)]:
            return tensors
    return []
