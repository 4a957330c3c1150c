"""The Python functions that graphs call back, and how their arguments travel."""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchblame._compile import dynamo
from torchblame._graphs.tracing import traced_frames
from torchblame._reports.attach import attach, stored_report
from torchblame._runtime.annotate import report_of_error
from torchblame._runtime.own_errors import without_failing

PRINT = "print"

# Says where each argument comes from, as (kind, payload): an index into one of the op's lists, a
# constant, or the templates of a container's items.
Template = tuple[str, Any]


def print_tensor(location: str, tensor: torch.Tensor) -> None:
    values = str(tensor.detach())
    print(f"{location}: {tuple(tensor.shape)}, {tensor.dtype}, {values}", file=sys.stdout)


_registered: dict[str, tuple[Callable[..., object], Template]] = {
    PRINT: (print_tensor, ("tuple", (("tensors", 0),)))
}
_numbers = itertools.count()


def split(value: object, lists: dict[str, list[Any]]) -> Template:
    """Moves the values that are known only at run time to ``lists``. Dynamo traces this."""
    if isinstance(value, tuple | list):
        kind = (
            "list"
            if isinstance(value, list)
            else "size"
            if isinstance(value, torch.Size)
            else "tuple"
        )
        return kind, tuple([split(item, lists) for item in value])
    if isinstance(value, dict):
        return "dict", tuple([split((key, item), lists) for key, item in value.items()])
    if isinstance(value, torch.Tensor):
        kind = "tensors"
    elif isinstance(value, int | torch.SymInt) and not isinstance(value, bool):
        kind = "integers"
    elif isinstance(value, float | torch.SymFloat):
        kind = "reals"
    else:
        return "constant", value
    lists[kind].append(value)
    return kind, len(lists[kind]) - 1


def _join(template: Template, lists: dict[str, Sequence[object]]) -> Any:
    kind, payload = template
    if kind == "constant":
        return payload
    if kind in lists:
        return lists[kind][payload]
    container = {"list": list, "tuple": tuple, "size": torch.Size, "dict": dict}[kind]
    return container([_join(item, lists) for item in payload])


def register(function: Callable[..., object], template: Template) -> str:
    key = f"{getattr(function, '__qualname__', type(function).__name__)}#{next(_numbers)}"
    _registered[key] = function, template
    return key


@dynamo.at_trace_time
def register_traced() -> str:
    """`register` for the locals ``fn`` and ``template`` of the frame that Dynamo is tracing."""
    frame = traced_frames()[-1]
    return register(dynamo.real_local(frame, "fn"), dynamo.real_local(frame, "template"))


def _explain(error: Exception, site: dict[str, Any]) -> None:
    attach(error, report_of_error(error, error.__traceback__, callback_site=site))


def call(
    function: Callable[..., object], arguments: Sequence[object], site: dict[str, Any]
) -> None:
    place = site["blame"]
    try:
        function(f"{place.get('file')}:{place.get('line')}", *arguments)
    except Exception as error:
        if stored_report(error) is None:
            without_failing(_explain, error, site)
        raise


def call_registered(
    key: str,
    tensors: Sequence[torch.Tensor],
    integers: Sequence[int],
    reals: Sequence[float],
    site: dict[str, Any],
) -> None:
    if key not in _registered:
        raise RuntimeError(
            f"this program calls back {key.partition('#')[0]}, which exists only in the process "
            "that exported it: a saved program can keep debug.print, but no debug.callback"
        )
    function, template = _registered[key]
    call(
        function, _join(template, {"tensors": tensors, "integers": integers, "reals": reals}), site
    )
