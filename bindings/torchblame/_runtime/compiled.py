"""Answers the extension about compiled graphs, and gives the errors in them their lines."""

import functools
import re
from typing import Any

from torchblame._extension import C
from torchblame._graphs import second_run
from torchblame._graphs.interpreter import Failure
from torchblame._reports.attach import attach, stored_report
from torchblame._runtime.annotate import is_shortage, message_of, report_of_error
from torchblame._runtime.own_errors import is_interruption
from torchblame._util.uncompiled import uncompiled

_ABOUT_INDICES = re.compile(r"out of (bounds|range)", re.IGNORECASE)
_FIRST_WORDS = 24


def _for_extension(answer: list[object] | Failure, wants_error: bool) -> object:
    if not isinstance(answer, Failure):
        return answer
    if is_interruption(answer.error, answer.error.__traceback__):
        raise answer.error
    if wants_error and answer.callers:
        return answer
    return "out_of_memory" if is_shortage(answer.error) else "failed"


@uncompiled
def run_graph(
    graph: Any, values: Any, storages: Any, stack: Any, how: str, backward: Any
) -> object:
    """The result is a list of results, or the name of a `SecondRunEnd`, or the error asked for."""
    # An error leads back to this frame, where a variable for it would keep its tensors alive.
    return _for_extension(
        second_run.run_graph(graph, values, storages, stack, how, backward), how == "until_error"
    )


@uncompiled
def watch_backward(node: Any) -> bool:
    """A hook on the node would be traced by compiled autograd, so its class is patched."""
    function = getattr(node, "_forward_cls", None)
    if function is None or not hasattr(function, "_aot_id"):
        return False
    if getattr(function.backward, "func", None) is not C.run_kept_backward:
        watched = functools.partial(C.run_kept_backward, function.backward)
        function.backward = staticmethod(functools.update_wrapper(watched, function.backward))
    return True


@uncompiled
def may_recur(error: BaseException) -> bool:
    """False for an error that no op of a graph raises, and for one that ends a GPU's context."""
    return (
        isinstance(error, RuntimeError | IndexError | ValueError | ArithmeticError)
        and stored_report(error) is None
        and not is_shortage(error)
        and "CUDA error" not in message_of(error)
    )


@uncompiled
def is_same_fault(first: Exception, second: object) -> bool:
    if not isinstance(second, Failure) or is_shortage(second.error):
        return False
    said, says = message_of(first), message_of(second.error)
    return (
        type(first).__name__ == "TorchRuntimeError"  # Fake tensors have their own words.
        or (says != "" and says[:_FIRST_WORDS] in said)
        or all(map(_ABOUT_INDICES.search, (said, says)))
    )


@uncompiled
def annotate_compiled(error: Exception, second: object) -> None:
    """Gives an error the report of the one that the same graph has raised op by op."""
    if isinstance(second, Failure) and is_same_fault(error, second):
        name = type(error).__name__
        attach(
            error,
            report_of_error(second.error, second.inside, callers=second.callers, type_name=name),
        )
