"""Says whether the program tests a value for NaN or Inf after that has left torch.

Both the recovery from a bad step and the finding about an escaped NaN rest on this one answer.
"""

import ast
import dis
import functools
from types import CodeType

from torchblame._introspect.dataflow import Spread
from torchblame._introspect.syntax import Position, SourceFile, name_in

_INF_TESTS = {"isinf", "isposinf", "isneginf"}
_NAN_TESTS = {"isnan", "isfinite", "isna", "isnull", "notna", "notnull", "asarray_chkfinite"}
_STATISTICS = ("mean", "sum", "prod", "min", "max", "std", "var", "median", "quantile")
_LEAVING_NANS_OUT = {
    *("dropna", "fillna", "nan_to_num", "masked_invalid", "fix_invalid", "masked_array"),
    *("fmax", "fmin", "where"),
    *(
        f"nan{each}"
        for each in (*_STATISTICS, "percentile", "argmin", "argmax", "cumsum", "cumprod")
    ),
}
_OVERWRITING = {"copy", "fill", "load_state_dict", "masked_fill", "where", "zero"}
_LEAVING_CALLS = {"exit", "_exit", "quit"}


def names_a_test(code: CodeType) -> bool:
    return not (_NAN_TESTS.isdisjoint(code.co_names) and _INF_TESTS.isdisjoint(code.co_names))


def may_replace_nans(code: CodeType) -> bool:
    """True for a function that names `nan_to_num`, or both a test and a way to overwrite values."""
    names = {name.rstrip("_") for name in code.co_names}
    overwrites = names & _OVERWRITING or dis.opmap["STORE_SUBSCR"] in code.co_code[::2]
    return "nan_to_num" in names or (names_a_test(code) and bool(overwrites))


def _is_test(call: ast.Call, is_inf: bool) -> bool:
    # `filter` takes its test as an argument.
    names = {name_in(each) for each in call.args} & (_NAN_TESTS | _INF_TESTS) | {name_in(call.func)}
    return bool(names & (_NAN_TESTS | _LEAVING_NANS_OUT) or (is_inf and names & _INF_TESTS))


def _leaves(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return name_in(last.value.func) in _LEAVING_CALLS
    return isinstance(last, ast.Break | ast.Continue | ast.Return | ast.Raise)


def _is_fixed(bound: ast.expr) -> bool:
    """True for a limit that is written out or is named as a constant, unlike the best so far."""
    if isinstance(bound, ast.UnaryOp):
        return _is_fixed(bound.operand)
    if isinstance(bound, ast.Call):  # An example is `float("inf")`.
        return name_in(bound.func) == "float" and all(map(_is_fixed, bound.args))
    name = name_in(bound)
    return isinstance(bound, ast.Constant) or name.isupper() or name == "inf"


def _is_guard(spread: Spread, value: ast.AST, is_inf: bool) -> bool:
    """True if a comparison turns a bad value aside, as ``not loss < 1e4`` does.

    ``loss < 1e-3`` before a ``break`` does not, and neither does ``not loss < best``.
    """
    file = spread.nodes[value]
    test = file.parents.get(value)
    if not isinstance(test, ast.Compare):
        return False
    sides = [test.left, *test.comparators]
    if len(sides) == 2 and ast.dump(sides[0]) == ast.dump(sides[1]):
        return True
    bounds = [
        (right if left is value else left, isinstance(op, ast.Lt | ast.LtE) == (left is value), op)
        for left, op, right in zip(sides, test.ops, sides[1:], strict=False)
        if value in (left, right)
    ]
    if any(isinstance(op, ast.Eq | ast.NotEq | ast.In | ast.NotIn) for *_, op in bounds):
        return is_inf and any("inf" in ast.unparse(bound).lower() for bound, *_ in bounds)
    # The best so far is an earlier one of these values.
    if any(bound in spread.nodes and name_in(bound) for bound, *_ in bounds):
        return False
    upper = [bound for bound, is_upper, _ in bounds if is_upper]
    # A NaN fails every comparison. An Inf is taken to be +inf, which passes each lower bound.
    holds, node = is_inf and not upper, test
    for parent in file.around(test):
        if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.Not):
            holds = not holds
        elif isinstance(parent, ast.If) and node is parent.test:
            taken, other = (parent.body, parent.orelse) if holds else (parent.orelse, parent.body)
            if _leaves(taken) or _leaves(other):
                return _leaves(taken)
            break
        elif isinstance(parent, ast.Assert):
            return not holds
        elif not isinstance(parent, ast.BoolOp):
            break
        node = parent  # type: ignore[assignment]
    return any(map(_is_fixed, upper or [bound for bound, *_ in bounds if is_inf]))


def _is_mask(file: SourceFile, index: ast.AST) -> bool:
    values = [index]
    if isinstance(index, ast.Name):  # Its assignments tell.
        uses = file.reads_in(file.scope_of(index.id, index), index.id)
        statements = (file.parents[each] for each in uses)
        values = [each.value for each in statements if isinstance(each, ast.Assign)]
    parts = (part for value in values for part in ast.walk(value))
    return any(isinstance(each, ast.Compare | ast.Invert) for each in parts)


def _is_masked(spread: Spread) -> bool:
    indices: dict[object, tuple[SourceFile, ast.AST]] = {}
    for node, file in spread.nodes.items():
        parent = file.parents.get(node)
        if isinstance(parent, ast.Subscript) and node is parent.value:
            index = parent.slice  # A variable is asked about once, however often it is used.
            is_name = isinstance(index, ast.Name)
            key = (file, name_in(index), file.scope_of(name_in(index), index)) if is_name else index
            indices[key] = file, index
    return any(_is_mask(file, index) for file, index in indices.values())


@functools.lru_cache(maxsize=256)
def tests_value(stack: tuple[Position, ...], is_inf: bool) -> bool | None:
    """Whether the program tests what the innermost line has taken out of torch, a NaN or an Inf.

    Where the source is not followed to the end, a function on the stack that names a test is
    taken to make it. If there is neither such a function nor any source, the answer is None.
    """
    spread = Spread(stack)
    is_followed = spread.is_known and not spread.leaves_source and stack[-1].is_users
    if not is_followed and any(at.names_a_test for at in stack):
        return True
    if not spread.is_known:
        return None
    # In `math.isnan(loss)`, the test itself takes the value out of torch.
    first = next(iter(spread.nodes))
    calls = [first, *(call for call, _ in spread.calls())]
    return (
        any(isinstance(call, ast.Call) and _is_test(call, is_inf) for call in calls)
        or any(_is_guard(spread, node, is_inf) for node in spread.nodes)
        or _is_masked(spread)
    )
