"""Keeps each graph that Dynamo hands to AOTAutograd, so that it can be run again op by op."""

import functools
import weakref
from typing import Any, NamedTuple

import torch

from torchblame._extension import C
from torchblame._graphs import tracing
from torchblame._graphs.kept import KeptGraph, attribute_of
from torchblame._graphs.stacks import Stacks
from torchblame._patches.patch import Function, Patch, wrapping
from torchblame._reports.attach import attach, stored_report
from torchblame._runtime.annotate import message_of, report_of_error
from torchblame._runtime.own_errors import without_failing
from torchblame._util.uncompiled import transparent, uncompiled

_FEATURE = "the lines inside compiled code"
# Only Inductor passes one of these, and which one depends on the release of torch.
_INDUCTORS_OPTIONS = {"cudagraphs", "compiler_config_extra"}


@wrapping
def _noting_sites(original: Function) -> Function:
    @transparent
    def create_node(self: Any, *args: object, **kwargs: object) -> object:
        node = original(self, *args, **kwargs)
        if node.op.startswith("call_"):
            without_failing(tracing.note_site, self.output_graph, node)
        return node

    return create_node


def _keep(module: object, examples: Any, options: dict[str, Any]) -> C.KeptGraph | None:
    # Compiled autograd runs a graph's backward itself, where we would not see it.
    if not isinstance(module, torch.fx.GraphModule) or torch._dynamo.config.compiled_autograd:
        return None
    if not any(map(tracing.site_of, module.graph.nodes)):
        return None
    is_inductors = not _INDUCTORS_OPTIONS.isdisjoint(options)
    return C.KeptGraph(KeptGraph(module.graph, attribute_of(module), examples, is_inductors))


@wrapping
def _keeping_graph(original: Function) -> Function:
    @transparent
    def aot_module_simplified(
        module: object, examples: Any, *args: object, **kwargs: Any
    ) -> object:
        # The compiler's passes change the graph in place, so the copy comes first.
        kept = without_failing(_keep, module, examples, kwargs)
        compiled = original(module, examples, *args, **kwargs)
        if kept is None:
            return compiled

        @functools.wraps(compiled)
        @transparent
        def call(*inputs: object) -> object:
            return kept.call(compiled, inputs)

        return call

    return aot_module_simplified


def _real_value(example: Any) -> object:
    return example.node.hint if isinstance(example, torch.SymInt | torch.SymFloat) else example


class _FailedTrace(NamedTuple):
    """The graph ends with the node that has failed, and its real inputs are at hand."""

    message: str
    graph: C.KeptGraph | None
    inputs: list[object]
    site: tracing.Site


_failed_traces: weakref.WeakKeyDictionary[object, _FailedTrace] = weakref.WeakKeyDictionary()


def _failed_trace(output: Any, message: str) -> _FailedTrace:
    graph, inputs = None, []
    if output.current_tracer.parent is None:
        given = [node.meta.get("grapharg") for node in output.graph.find_nodes(op="placeholder")]
        inputs = [_real_value(getattr(each, "example", None)) for each in given]
        graph = C.KeptGraph(KeptGraph(output.graph, dict(output.nn_modules).get, inputs, False))
    return _FailedTrace(message, graph, inputs, tracing.current_site(output))


@uncompiled
def _keep_failure(message: str) -> None:
    if (output := tracing.tracer_of_thread()) is not None:
        _failed_traces[output.tracing_context] = _failed_trace(output, message)


@wrapping
def _keeping_failure(original: Function) -> Function:
    """From torch 2.14 on, Dynamo erases the node and leaves its frames before it raises."""

    @uncompiled
    def get_concrete_sizes_from_symints(*args: object, **kwargs: object) -> object:
        message = original(*args, **kwargs)
        without_failing(_keep_failure, message)
        return message

    return get_concrete_sizes_from_symints


@uncompiled
def _explain(error: Exception) -> None:
    if (output := tracing.tracer_of_thread()) is None:
        return
    failed = _failed_traces.pop(output.tracing_context, None)
    if failed is None or failed.message.partition("\n")[0] not in message_of(error):
        failed = _failed_trace(output, "")
    if failed.graph is not None:
        failed.graph.explain(failed.inputs, error)
    if stored_report(error) is None:
        callers = Stacks(C.current_frames(), ()).at(failed.site)
        attach(error, report_of_error(error, None, callers=callers))


@wrapping
def _explaining_error(original: Function) -> Function:
    @uncompiled
    def __init__(self: Exception, *args: object, **kwargs: object) -> None:
        original(self, *args, **kwargs)
        without_failing(_explain, self)

    return __init__


PATCHES = [
    Patch("torch._dynamo.output_graph", "SubgraphTracer.create_node", _noting_sites, _FEATURE),
    Patch("torch._dynamo.backends.common", "aot_module_simplified", _keeping_graph, _FEATURE),
    Patch("torch._dynamo.utils", "get_concrete_sizes_from_symints", _keeping_failure, _FEATURE),
    Patch("torch._dynamo.exc", "TorchRuntimeError.__init__", _explaining_error, _FEATURE),
]
