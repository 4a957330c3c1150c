"""Reads Dynamo's private state, from a function that it calls while it traces."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

from torchblame._graphs.tracing import local_of

_Function = TypeVar("_Function", bound=Callable[..., Any])


def at_trace_time(function: _Function) -> _Function:
    """``torch.compiler.assume_constant_result``, without the import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _from_source(source: Any, output: Any) -> object:
    from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard

    name = source.name() if callable(source.name) else source.name
    value = eval(name, {"L": output.local_scope, "G": output.global_scope, **_get_closure_vars()})
    # Dynamo's own guards accept any closure of the same code, and the graph would call this one.
    owner = getattr(value, "__self__", None)
    is_made_on_access = owner is not None and not isinstance(owner, types.ModuleType)
    guarded = getattr(source, "base", source) if is_made_on_access else source
    install_guard(guarded.make_guard(GuardBuilder.ID_MATCH))
    return value


def _real(variable: Any, output: Any) -> Any:
    kind = type(variable).__name__
    real = functools.partial(_real, output=output)
    if kind == "CellVariable":
        return types.CellType(real(output.side_effects.load_cell(variable)))
    # To look at a list would guard its length, and the callback may well append to it.
    if "Lazy" in kind and variable.source is not None and not variable.is_realized():
        return _from_source(variable.source, output)
    variable = variable.realize()
    kind = type(variable).__name__
    if kind == "ConstantVariable":
        return variable.value
    if kind.endswith(("TensorVariable", "SymNodeVariable")) and variable.source is None:
        raise TypeError(
            "a compiled callback cannot capture a tensor or a size: pass it as an argument"
        )
    if kind == "GetAttrVariable":
        return getattr(real(variable.obj), variable.name)
    if kind == "UserMethodVariable":
        return types.MethodType(variable.fn, real(variable.obj))
    if variable.source is not None:
        return _from_source(variable.source, output)
    if kind in ("TupleVariable", "ListVariable"):
        return variable.python_type()(map(real, variable.items))
    if kind == "FunctoolsPartialVariable":
        keywords = {name: real(value) for name, value in variable.keywords.items()}
        return functools.partial(real(variable.func), *map(real, variable.args), **keywords)
    if kind == "NestedUserFunctionVariable":
        defaults, closure = (
            None if each is None else real(each) for each in (variable.defaults, variable.closure)
        )
        return types.FunctionType(variable.get_code(), variable.f_globals, None, defaults, closure)
    return variable.as_python_constant()


def real_local(frame: Any, name: str) -> Any:
    """The object behind a local of a traced frame. The graph is guarded on its identity."""
    return _real(local_of(frame, name), frame.output)
