"""Runs a kept graph again for the extension, which has set the thread apart for that."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchblame._extension import C
from torchblame._graphs.interpreter import Failure, Interpreter
from torchblame._graphs.kept import NARROW, KeptGraph
from torchblame._graphs.stacks import Stacks
from torchblame._introspect.frames import RawFrame
from torchblame._util.quiet import without_warnings

Backward = tuple[list[RawFrame], list[int]]  # It has its stack, and the output of each gradient.


def _with_graph(value: Tensor, is_leaf: bool) -> Tensor:
    """A report calls a leaf that requires grad a parameter, so an activation must not be one."""
    value.requires_grad_()
    return value if is_leaf else C.run_unobserved(torch.ops.aten._unsafe_view, value, value.shape)  # type: ignore[return-value]


def _drop(_saved: object) -> Any:
    return None


def _prepared(value: Any, use: str, is_wide: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    if is_wide and value.dtype in NARROW:
        return value.float()
    return value if use == "read" else value.clone()


def _gradients(
    run: Interpreter,
    outputs: list[Any],
    inputs: list[Any],
    incoming: Sequence[Tensor],
    backward: Backward,
) -> list[object]:
    run.backward_stack, positions = backward
    pairs = [
        (outputs[position], gradient)
        for position, gradient in zip(positions, incoming, strict=True)
        if outputs[position].requires_grad
    ]
    wanted = [each for each in inputs if getattr(each, "requires_grad", False)]
    # `torch.autograd.grad` would add a frame that looks like a second backward call.
    found = iter(
        run.call(
            run.backward_stack,
            torch.autograd.Variable._execution_engine.run_backward,
            *zip(*pairs, strict=True),
            False,
            False,
            tuple(wanted),
            True,
            False,
        )
    )
    gradients = [next(found) if getattr(each, "requires_grad", False) else None for each in inputs]
    return gradients + [output for output, _ in pairs]


def _results(
    run: Interpreter,
    graph: KeptGraph,
    values: list[Any],
    stack: list[RawFrame],
    is_wide: bool,
    backward: Backward | None,
) -> list[object]:
    inputs, incoming = values[: len(graph.uses)], values[len(graph.uses) :]
    torch._C._set_grad_enabled(graph.has_grad_mode)
    for position, value in enumerate(inputs):
        if graph.has_grad_mode and graph.requires_grad[position] and not value.requires_grad:
            inputs[position] = _with_graph(value, graph.is_leaf[position])
    with contextlib.ExitStack() as modes:
        if backward is None and not graph.body.differentiates:  # Nothing need be saved then.
            modes.enter_context(torch.autograd.graph.saved_tensors_hooks(_drop, _drop))
        own = [
            run.call(stack, _prepared, *each, is_wide)
            for each in zip(inputs, graph.uses, strict=True)
        ]
        outputs = list(modes.enter_context(run).run(graph.body, own))
    if backward is not None:
        return _gradients(run, outputs, inputs, incoming, backward)
    written = (position for position, use in enumerate(graph.uses) if use != "read")
    return outputs + [run.call(stack, own[each].to, inputs[each].dtype) for each in written]


def run_graph(
    graph: KeptGraph,
    values: list[Any],
    storages: set[int],
    stack: list[RawFrame],
    how: str,
    backward: Backward | None,
) -> list[object] | Failure:
    """``how`` is a `RunAs` of the extension. The results are those of its `KeptGraph::run`."""
    is_outline = how == "outline"
    # Autocast does nothing for tensors without values, whose dtypes would then not fit.
    is_wide = how == "wide" or is_outline
    run = Interpreter(graph, Stacks(stack, storages), is_wide, is_outline)
    try:
        with without_warnings():
            return _results(run, graph, values, stack, is_wide, backward)
    except Exception as error:
        if run.failure is not None and run.failure.error is error:
            return run.failure
        return Failure(error, [], None)
    finally:
        run.failure = None  # Its traceback leads back here, and would keep all tensors alive.
