"""Reads from the source whether a call of `train` or of dropout means the mode that it has."""

import ast

from torchblame._extension import C
from torchblame._introspect.frames import Frame, Owner, describe
from torchblame._introspect.syntax import Position, SourceFile, name_in, parsed

_ATTENTION = "scaled_dot_product_attention"


def line_of(site: C.Site) -> Frame | None:
    frames = describe(site.frames(), may_search=False)
    return next((each for each in reversed(frames) if each.owner != Owner.FRAMEWORK), None)


def _call_at(frame: Frame | None) -> tuple[SourceFile, ast.Call] | None:
    source = parsed(frame.file) if frame and frame.source else None
    if not frame or not source:
        return None
    call = source.node_at(
        Position(frame.file, frame.line, frame.column, frame.end_column, True, False)
    )
    return (source, call) if isinstance(call, ast.Call) else None


def _in_one_function(first: C.Site, second: C.Site) -> tuple[SourceFile, ast.Call, ast.Call] | None:
    one, other = _call_at(line_of(first)), _call_at(line_of(second))
    if not one or not other or (source := one[0]) is not other[0]:
        return None
    is_one = source.function_around(one[1]) is source.function_around(other[1])
    return (source, one[1], other[1]) if is_one else None


def is_chosen(training: C.Site, evaluating: C.Site) -> bool:
    """A function that calls `eval`, and then `train` only on a condition, has both in mind."""
    if not (calls := _in_one_function(evaluating, training)):
        return False
    source, earlier, call = calls
    arguments = [*call.args, *(each.value for each in call.keywords)]
    only_around_call = set(source.around(call)) - set(source.around(earlier))
    return any(not isinstance(each, ast.Constant) for each in arguments) or any(
        isinstance(each, ast.If | ast.IfExp | ast.Match) for each in only_around_call
    )


def is_taken_back(training: C.Site, evaluating: C.Site) -> bool:
    """A function that puts passes between `train` and `eval` wants them in training mode."""
    calls = _in_one_function(training, evaluating)
    return calls is not None and calls[1].lineno < calls[2].lineno


def neglected_argument(frame: Frame) -> str | None:
    """A call that says in any way what it wants in each mode is taken at its word."""
    if not (parsed_call := _call_at(frame)):
        return None
    source, call = parsed_call
    name, keywords = name_in(call.func), {each.arg: each.value for each in call.keywords}
    if name == _ATTENTION:
        function = source.function_around(call)
        has_thought = function is None or "training" in ast.unparse(function)
        is_plain = isinstance(keywords.get("dropout_p"), ast.Attribute | ast.Constant | ast.Name)
        return "dropout_p" if is_plain and not has_thought else None
    is_functional = (
        name.startswith("dropout") and name_in(getattr(call.func, "value", call)) != "self"
    )
    is_silent = len(call.args) < 3 and not {"training", None} & keywords.keys()
    return "training" if is_functional and is_silent else None
