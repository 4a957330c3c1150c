"""Notes where each node of a graph comes from, while Dynamo traces it."""

import weakref
from types import CodeType
from typing import Any, NamedTuple

from torch.nn import Module

from torchblame._introspect.rewritten import as_written
from torchblame._introspect.source import Position

# A node's own data is copied and pickled, so it gets only a number.
_SITE_NUMBER = "torchblame_site"


class TracedFrame(NamedTuple):
    code: CodeType
    position: Position
    instruction: str
    module: weakref.ref[Module] | None  # The frame runs this one's `forward`.


Site = tuple[TracedFrame, ...]  # The outermost frame comes first.

_sites_by_compilation: weakref.WeakKeyDictionary[object, list[Site]] = weakref.WeakKeyDictionary()


def tracer_of_thread() -> Any:
    """The graph that Dynamo is building on this thread, or None."""
    from torch._dynamo.symbolic_convert import tls

    root = getattr(tls, "current_tx", None)
    return None if root is None else root.output


def traced_frames(output: Any = None) -> list[Any]:
    """The frames that Dynamo is tracing, outermost first."""
    output = output or tracer_of_thread()
    frame = None if output is None else output.current_tx
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = getattr(frame, "parent", None)
    return frames[::-1]


def local_of(frame: Any, name: str) -> Any:
    variable = frame.symbolic_locals.get(name)
    if type(variable).__name__ == "CellVariable":
        return frame.output.side_effects.load_cell(variable)
    return variable


def module_of(frame: Any) -> Module | None:
    """The module whose ``forward`` a traced frame runs."""
    code = as_written(frame.f_code)
    if "forward" not in code.co_name or code.co_argcount == 0:
        return None
    variable = local_of(frame, code.co_varnames[0])
    if variable is None:  # Dynamo drops a local that is not used again.
        module = frame.f_locals.get(code.co_varnames[0])
    elif "Lazy" in type(variable).__name__ and not variable.is_realized():
        module = variable.peek_value()  # To realize the variable would add guards.
    else:
        variable = variable.realize()
        key = vars(variable).get("module_key")
        module = frame.output.get_submodule(key) if key else vars(variable).get("value")
    return module if isinstance(module, Module) else None


def _traced_frame(frame: Any) -> TracedFrame:
    known = vars(frame)
    if "_torchblame_module" not in known:
        module = module_of(frame)
        known["_torchblame_module"] = None if module is None else weakref.ref(module)
    instruction = frame.current_instruction
    position = instruction.positions or (frame.lineno, frame.lineno, None, None)
    return TracedFrame(frame.f_code, position, instruction.opname, known["_torchblame_module"])


def current_site(output: Any) -> Site:
    return tuple(map(_traced_frame, traced_frames(output)))


def note_site(output: Any, node: Any) -> None:
    sites = _sites_by_compilation.setdefault(output.tracing_context, [])
    node.meta[_SITE_NUMBER] = len(sites)
    sites.append(current_site(output))


def site_of(node: Any) -> Site:
    """The result is empty for a node that a pass of the compiler has added."""
    from torch._guards import TracingContext

    compilation = TracingContext.try_get()
    sites = _sites_by_compilation.get(compilation, []) if compilation else []
    number = node.meta.get(_SITE_NUMBER, len(sites))
    return sites[number] if number < len(sites) else ()
