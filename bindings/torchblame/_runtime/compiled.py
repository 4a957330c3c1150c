"""Answers the extension about compiled graphs, and gives the errors in them their lines."""

import functools
import re
import traceback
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


@uncompiled
def run_graph(graph: Any, values: Any, stack: Any, how: str, backward: Any) -> object:
    """The result is a list of results, or the name of a `SecondRunEnd`, or the error asked for."""
    answer = second_run.run_graph(graph, values, stack, how, backward)
    if not isinstance(answer, Failure):
        return answer
    if is_interruption(answer.error, answer.error.__traceback__):
        raise answer.error
    if how == "until_error" and answer.callers:
        return answer
    traceback.clear_frames(answer.error.__traceback__)
    return "out_of_memory" if is_shortage(answer.error) else "failed"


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


def _is_same_fault(first: Exception, second: Failure) -> bool:
    said, says = message_of(first), message_of(second.error)
    return (
        type(first).__name__ == "TorchRuntimeError"  # Fake tensors have their own words.
        or (says != "" and says[:_FIRST_WORDS] in said)
        or all(map(_ABOUT_INDICES.search, (said, says)))
    )


@uncompiled
def annotate_compiled(error: Exception, second: object) -> None:
    """Gives an error the report of the one that the same graph has raised op by op."""
    if not isinstance(second, Failure):
        return
    if not is_shortage(second.error) and _is_same_fault(error, second):
        data = report_of_error(
            second.error, second.inside, callers=second.callers, type_name=type(error).__name__
        )
        attach(error, data)
    traceback.clear_frames(second.error.__traceback__)
