"""Turns an exported program's range constraints into checks that name their line."""

import copy
import json
import linecache
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from torchblame._compile import ops
from torchblame._extension import C
from torchblame._introspect.frames import Frame, Owner, Role, owner_of

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)\n?(?!\s*File ")(.*)', re.MULTILINE)
_KEPT_METADATA = ("stack_trace", "nn_module_stack", "torch_fn", "source_fn_stack")
_CHECKS = (ops.check_range, ops.check_range_in_subgraph)

# What "value OP bound" allows, as offsets from the bound to the lowest and the highest value.
_LIMITS = {
    operator.ge: (0, None),
    operator.gt: (1, None),
    operator.le: (None, 0),
    operator.lt: (None, -1),
    operator.eq: (0, 0),
}


@dataclass
class _Range:
    """The range of a node's value or, with ``dim``, of one of its sizes."""

    node: Node
    dim: int | None = None
    low: int | None = None
    high: int | None = None
    message: str = ""

    def narrow(self, low: int | None, high: int | None) -> None:
        self.low = max((each for each in (self.low, low) if each is not None), default=None)
        self.high = min((each for each in (self.high, high) if each is not None), default=None)


def _expression(value: object) -> Any:
    return value.node.expr if isinstance(value, torch.SymInt) else None


def _symbolic_values(node: Node) -> Iterator[tuple[Any, int | None]]:
    value = node.meta.get("val")
    candidates = enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]
    for dim, size in candidates:
        if (expression := _expression(size)) is not None and expression.free_symbols:
            yield expression, dim


def _asserted_ranges(graph: Graph) -> Iterator[tuple[Any, Node, int | None, int | None, str]]:
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
        test, message = node.args
        if not isinstance(test, Node) or test.target not in _LIMITS:
            continue
        value, bound = test.args
        low, high = _LIMITS[test.target]
        if isinstance(bound, Node):
            value, bound = bound, value
            low, high = (None if each is None else -each for each in (high, low))
        if isinstance(value, Node) and type(bound) is int:
            expression = _expression(value.meta.get("val"))
            low, high = (None if each is None else bound + each for each in (low, high))
            users_message = "" if message.startswith("Runtime assertion failed") else message
            if expression is not None:
                yield expression, value, low, high, users_message


def _find_ranges(graph: Graph, constraints: dict[Any, Any]) -> dict[Any, _Range]:
    """By expression, at the node that first has its value."""
    first: dict[Any, _Range] = {}
    for node in graph.nodes:
        for expression, dim in _symbolic_values(node):
            first.setdefault(expression, _Range(node, dim))
    ranges: dict[Any, _Range] = {}
    covered: set[Any] = set()
    for expression, found in first.items():
        if expression not in constraints or expression.free_symbols <= covered:
            continue
        covered |= expression.free_symbols
        bounds = constraints[expression]
        low, high = (
            int(each) if each.is_Integer else None for each in (bounds.lower, bounds.upper)
        )
        # An automatic size is traced as if it were at least 2, which is no demand on the input.
        is_assumed = found.node.op == "placeholder" and high is None and low == 2
        ranges[expression] = found
        found.narrow(None if is_assumed else low, high)
    for expression, node, low, high, message in _asserted_ranges(graph):
        found = ranges.setdefault(expression, first.get(expression, _Range(node)))
        found.narrow(low, high)
        found.message = found.message or message
    for check in (node for node in graph.nodes if node.target in _CHECKS):
        ranges.pop(_expression(check.args[0].meta.get("val")), None)
    return {
        expression: each
        for expression, each in ranges.items()
        if each.high is not None or (each.low is not None and (each.dim is None or each.low > 0))
    }


def _site(node: Node) -> str:
    frames = []
    for file, line, function, text in _FRAME.findall(node.meta.get("stack_trace") or ""):
        frame = Frame(file, int(line), function, owner_of(file, ""), Role.PLAIN)
        if frame.owner != Owner.FRAMEWORK:
            frame.source = linecache.getline(file, frame.line).rstrip() or text.strip() or None
        frames.append(frame)
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    if frames and modules:
        frames[-1].module = modules[-1][0]
    return json.dumps({"blame": C.blame_of(frames)})


def _insert_check(graph: Graph, found: _Range, op: Any) -> None:
    node = value = found.node
    is_input = node.op == "placeholder"
    # An input has no line of its own, so it takes that of its first use.
    uses = [each for each in graph.nodes if node in each.all_input_nodes] if is_input else [node]
    origin = next((each for each in [*uses, *graph.nodes] if each.meta.get("stack_trace")), node)
    name = f"input {node.name}" if is_input else "the result"
    subject = (
        f"size {found.dim} of {name}"
        if found.dim is not None
        else name
        if is_input
        else "the value"
    )

    def add(target: Any, arguments: tuple[Any, ...], result: object) -> Node:
        added = graph.call_function(target, arguments)
        added.meta.update({key: origin.meta[key] for key in _KEPT_METADATA if key in origin.meta})
        added.meta.update(val=result, torch_fn=(added.name, f"OpOverload.{target.__name__}"))
        return added

    following = next(n for n in graph.nodes if n.op != "placeholder") if is_input else node.next
    with graph.inserting_before(following):
        if found.dim is not None:
            value = add(
                torch.ops.aten.sym_size.int, (node, found.dim), node.meta["val"].shape[found.dim]
            )
        add(op, (value, found.low, found.high, subject, found.message, _site(origin)), None)


def _copy_graphs(module: GraphModule) -> GraphModule:
    """New graphs and metadata. Weights and fake tensors are shared, since neither is changed."""
    graph = Graph()
    originals: dict[Node, Node] = {}
    for node in module.graph.nodes:
        originals[node] = graph.node_copy(node, originals.__getitem__)
        originals[node].name = node.name  # The signature refers to it.
    copied = GraphModule(module, graph)
    copied.meta.update(module.meta)
    for name, child in list(copied.named_children()):
        if isinstance(child, GraphModule):
            setattr(copied, name, _copy_graphs(child))
    return copied


def add_checks(program: ExportedProgram) -> ExportedProgram:
    """Returns a program whose range constraints are checked as it runs.

    These are its dynamic input sizes, and data-dependent values such as those of ``.item()`` and
    ``nonzero``. A failure raises `CheckError` with the source line, the value and the range. The
    original is untouched, and a second application changes nothing.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"add_checks expects a torch.export.ExportedProgram, got {type(program).__name__}"
        )
    root = _copy_graphs(program.graph_module)
    checked_inputs: set[Any] = set()
    for module in (each for each in root.modules() if isinstance(each, GraphModule)):
        # A subgraph may number its symbols by itself, so only its own assertions count there.
        is_root = module is root
        ranges = _find_ranges(module.graph, program.range_constraints if is_root else {})
        for expression, found in reversed(ranges.items()):
            _insert_check(module.graph, found, _CHECKS[0 if is_root else 1])
            if is_root and found.node.op == "placeholder":
                checked_inputs |= expression.free_symbols
        module.recompile()
    checked = program._update(root, copy.deepcopy(program.graph_signature))
    checked._guards_code = list(program._guards_code)
    # torch would test these inputs first, and name neither line nor value.
    for expression, bounds in checked.range_constraints.items():
        if expression.free_symbols & checked_inputs:
            checked.range_constraints[expression] = type(bounds)(
                0, type(bounds).unknown_int().upper
            )
    return checked
