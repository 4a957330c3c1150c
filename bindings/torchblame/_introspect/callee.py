"""Names the function of torch's that a line is calling."""

import ast
import dis
import os
from collections.abc import Sequence
from types import CodeType

import torch

from torchblame._introspect.source import expression_at, position_at

TORCH = os.path.dirname(torch.__file__) + os.sep

Site = tuple[CodeType, int]

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_STORES = {dis.opmap.get(name) for name in ("STORE_SUBSCR", "STORE_SLICE")}
_NAMESPACES = (torch.Tensor, torch.nn.functional, torch.linalg, torch.special, torch.fft)
# A frame whose name has one of these words stands for the whole feature.
_FEATURES = {
    "SpectralNorm": "spectral_norm",
    "WeightNorm": "weight_norm",
    "MultiheadAttention.forward": "MultiheadAttention",
    "multi_head_attention_forward": "MultiheadAttention",
    "DataLoaderIter": "DataLoader",
}
# These run code of the program's, or code that was generated from it.
_RUNNERS = (
    "_dynamo/",
    "_functorch/",
    "_inductor/",
    "fx/",
    "jit/",
    "autograd/f",
    "utils/checkpoint",
)
_PASSING_FILES = ("_jit_internal.py", "overrides.py", "utils/_", "_compile.py", "_ops.py", "amp/au")
_PYTHON_KERNELS = ("_prims", "_refs/", "_decomp/", "_meta_registrations.py", "_library/")
_PASSING_NAMES = {"_wrapped_call_impl", "_call_impl", "inner", "wrapped", "wrapper", "_use_grad"}


def _from_source(code: CodeType, offset: int) -> str | None:
    expression = expression_at(code.co_filename, position_at(code, offset))
    if isinstance(expression, ast.BinOp):
        return _OPERATORS.get(type(expression.op))
    if isinstance(expression, ast.Subscript):
        is_store = code.co_code[offset] in _STORES
        return "setitem" if is_store else "indexing"
    if not isinstance(expression, ast.Call):
        return None
    name: str = getattr(expression.func, "attr", None) or getattr(expression.func, "id", "_")
    is_torchs = any(hasattr(each, name) for each in _NAMESPACES) or name in vars(torch)
    return name if is_torchs and not name.startswith("_") and name != "apply" else None


def _from_name(code: CodeType) -> str | None:
    name = code.co_qualname.removesuffix(".__init__").removesuffix(".__new__")
    if name.startswith("Tensor.__"):  # An example is `__rtruediv__`.
        return next((each for each in ("div", "pow", "sub", "matmul") if each in name), None)
    name = name.removeprefix("Tensor.").removeprefix("Module.")
    return None if name.startswith("_") or "<" in name else name


def callee_of(line: Site, inside: Sequence[Site]) -> str | None:
    """``inside`` are the frames that run under ``line``, none of which can be blamed."""
    own = [(code, offset) for code, offset in inside if code.co_filename.startswith(TORCH)]
    files = [code.co_filename.removeprefix(TORCH) for code, _ in own]
    if any(file.startswith(_RUNNERS) for file in files):
        return None
    for word, feature in _FEATURES.items():
        if any(word in code.co_qualname for code, _ in own):
            return feature
    if files and files[0].startswith(_PYTHON_KERNELS):
        return _from_source(*line)
    telling = [
        (code, offset)
        for (code, offset), file in zip(own, files, strict=True)
        if not file.startswith(_PASSING_FILES) and code.co_name not in _PASSING_NAMES
    ]
    if not telling:
        return _from_source(*line) if len(own) == len(inside) else None
    if telling[0][0].co_name != "forward":
        return _from_name(telling[0][0])
    # A layer is known by the function that it comes down to.
    functions = (code for code, _ in telling if code.co_filename == TORCH + "nn/functional.py")
    function = next(functions, None)
    return _from_name(function) if function else _from_source(*telling[-1])
