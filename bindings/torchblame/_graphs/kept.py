"""A copy of one of Dynamo's graphs that holds no fake tensor, and that no pass will change."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torchblame._graphs import vetting
from torchblame._graphs.tracing import Site, site_of

NARROW = (torch.float16, torch.bfloat16)


class ResultOf:
    """Stands in a step's arguments for the result of an earlier step."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Step(NamedTuple):
    kind: str  # This is the `op` of fx.
    target: Any
    args: Any
    kwargs: Any
    site: Site
    dtype: torch.dtype | None
    last_reads: list[int]  # No later step needs the results of these.


class Steps:
    """The nodes of a graph or of a subgraph."""

    def __init__(self, graph: fx.Graph, attribute: Callable[[str], object]) -> None:
        self.steps: list[Step] = []
        self.refusal: str | None = None
        self.is_narrow = False
        # A transform of `torch.func` refuses hooks for saved tensors, and `grad` needs the tensors.
        self.differentiates = False
        results: dict[fx.Node, ResultOf] = {}
        for node in graph.nodes:
            results[node] = ResultOf(len(self.steps))
            self.refusal = self.refusal or vetting.refusal_of(node)
            target = (
                self._constant(attribute(node.target)) if node.op == "get_attr" else node.target
            )
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.__getitem__)  # type: ignore[arg-type]
            example = node.meta.get("example_value")
            dtype = example.dtype if isinstance(example, torch.Tensor) else None
            self.steps.append(Step(node.op, target, args, kwargs, site_of(node), dtype, []))
            self.is_narrow |= dtype in NARROW
            self.differentiates |= vetting.name_of(target) in (
                "grad",
                "_saved_tensors_hooks_disable",
            )
        for node, result in results.items():
            last = max((results[user].index for user in node.users), default=result.index)
            self.steps[last].last_reads.append(result.index)

    def _constant(self, value: object) -> object:
        if isinstance(value, fx.GraphModule):
            inner = Steps(value.graph, attribute_of(value))
            self.refusal = self.refusal or inner.refusal
            self.is_narrow |= inner.is_narrow
            self.differentiates |= inner.differentiates
            return inner
        if type(value) is not torch.Tensor or value.requires_grad:
            self.refusal = self.refusal or "has_unusual_input"
            return None
        return value


def attribute_of(module: fx.GraphModule) -> Callable[[str], object]:
    return lambda path: functools.reduce(getattr, path.split("."), module)


class KeptGraph:
    """It must be made under the grad mode and the autocast of the graph's calls."""

    def __init__(
        self,
        graph: fx.Graph,
        attribute: Callable[[str], object],
        examples: Sequence[object],
        is_inductors: bool,
    ) -> None:
        self.body = Steps(graph, attribute)
        self.uses = [vetting.use_of(node) for node in graph.find_nodes(op="placeholder")]
        self.refusal = self.body.refusal
        self.requires_grad = [getattr(each, "requires_grad", False) for each in examples]
        self.is_leaf = [getattr(each, "is_leaf", True) for each in examples]
        self.has_grad_mode = torch.is_grad_enabled()
        self.autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        self.fuses_narrow_values = is_inductors and self.body.is_narrow
        self.has_inductors_numbers = is_inductors and not torch._inductor.config.fallback_random
