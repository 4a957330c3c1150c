"""Reads the forward stack of an autograd node."""

from traceback import FrameSummary, StackSummary

import torch

from torchblame._extension import C


def trace_of(
    tensor_or_node: torch.Tensor | torch.autograd.graph.Node | None,
) -> StackSummary | None:
    """The stack that made a node, or a tensor's ``grad_fn``, outermost first.

    The frames of torch and the standard library are left out. None if there is no node, or if it
    was made while watching was off.
    """
    node = tensor_or_node.grad_fn if isinstance(tensor_or_node, torch.Tensor) else tensor_or_node
    if not (node is None or C.is_node(node) or isinstance(node, torch._C._FunctionBase)):
        raise TypeError(f"trace_of expects a tensor or an autograd node, got {type(node).__name__}")
    frames = C.trace_of(node)
    if frames is None:
        return None
    return StackSummary(FrameSummary(f["file"], f["line"], f["function"]) for f in frames)
