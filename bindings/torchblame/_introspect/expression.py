"""Finds the tensors that a failing expression names, without running any code of the program's."""

import ast
from collections.abc import Iterable
from types import FrameType

from torch import Tensor
from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect.source import expression_at, has_changed, position_at

_MAX_TENSORS = 8


def _attribute(owner: object, name: str) -> object:
    if not type(owner).__dictoffset__:
        return None
    own = object.__getattribute__(owner, "__dict__")
    tables = ("_parameters", "_buffers", "_modules") if issubclass(type(owner), Module) else ()
    holders = (own, *(own.get(table, {}) for table in tables))
    return next((each[name] for each in holders if name in each), None)


class Expression:
    """The expression at which a frame has stopped."""

    def __init__(self, frame: FrameType, offset: int) -> None:
        code = frame.f_code
        position = position_at(code, offset)
        is_stale = has_changed(code, position)
        self._tree = None if is_stale else expression_at(code.co_filename, position)
        self._variables = {**frame.f_globals, **C.variables_of(frame)}

    def _value(self, node: ast.AST) -> object:
        if isinstance(node, ast.Name):
            return self._variables.get(node.id)
        if isinstance(node, ast.Attribute):
            return _attribute(self._value(node.value), node.attr)
        if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
            container = self._value(node.value)
            return container.get(node.slice.value) if type(container) is dict else None
        return None

    def _tensors(self, nodes: Iterable[ast.AST]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        for node in nodes:
            value = self._value(node)
            if issubclass(type(value), Tensor) and len(found) < _MAX_TENSORS:
                found[ast.unparse(node)] = value  # type: ignore[assignment]
        return found

    def named_tensors(self) -> dict[str, Tensor]:
        return self._tensors(ast.walk(self._tree)) if self._tree else {}

    def operands(self) -> dict[str, Tensor]:
        """Its own operands, or none if one of them is computed on the spot, and so is gone."""
        tree = self._tree
        if isinstance(tree, ast.BinOp):
            nodes = [tree.left, tree.right]
        elif isinstance(tree, ast.Call):
            owner = [tree.func.value] if isinstance(tree.func, ast.Attribute) else []
            nodes = [*owner, *tree.args, *(keyword.value for keyword in tree.keywords)]
        else:
            return {}
        parts = [each for node in nodes for each in getattr(node, "elts", [node])]
        return {} if any(map(self._may_be_lost_tensor, parts)) else self._tensors(parts)

    def _may_be_lost_tensor(self, node: ast.AST) -> bool:
        text = ast.unparse(node)
        if self._value(node) is not None or any(
            word in text for word in (".size(", ".shape", "len(")
        ):
            return False
        return isinstance(node, ast.Call | ast.Subscript) or bool(self._tensors(ast.walk(node)))
