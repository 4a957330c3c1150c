"""Reads from the source what the running lines of a stack are in the middle of."""

import ast
from collections.abc import Iterator, Sequence

from torchblame._introspect.frames import Owner, RawFrame, owner_of
from torchblame._introspect.paths import Root, steps_along
from torchblame._introspect.source import has_changed, position_at
from torchblame._introspect.syntax import name_in, parsed

_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def _running_nodes(stack: Sequence[RawFrame]) -> Iterator[tuple[int, ast.AST]]:
    """Each piece of syntax around a running line, innermost first, with the depth of its frame."""
    for depth, (code, offset, _) in reversed(list(enumerate(stack, 1))):
        position = position_at(code, offset)
        if owner_of(code.co_filename, "") != Owner.USER or has_changed(code, position):
            continue
        file = parsed(code.co_filename)
        line, _, column, _ = position
        nodes = (
            [each for each in file.lines[line or 0] if each.col_offset == column] if file else []
        )
        for node in [nodes[-1], *file.around(nodes[-1])] if file and nodes else ():
            yield depth, node
            if isinstance(node, ast.stmt):
                break


def frames_to_comprehension(stack: Sequence[RawFrame]) -> int:
    running = _running_nodes(stack)
    return next((depth for depth, node in running if isinstance(node, _COMPREHENSIONS)), 0)


def frames_to_assignment(stack: Sequence[RawFrame], root: Root, path: Sequence[object]) -> int:
    """Finds the assignment that is to replace ``root`` or an attribute on ``path``, unread."""
    attributes = {step.name for step in steps_along(path)}
    for depth, node in _running_nodes(stack):
        if not isinstance(node, ast.Assign):
            continue
        code = stack[depth - 1][0]
        is_its_frame = (code.co_filename, code.co_name) == (root.file, root.function or "<module>")
        read = set(map(name_in, ast.walk(node.value)))
        for target in (part for each in node.targets for part in getattr(each, "elts", [each])):
            is_variable = isinstance(target, ast.Name) and is_its_frame and target.id == root.name
            is_attribute = isinstance(target, ast.Attribute) and target.attr in attributes
            if (is_variable or is_attribute) and name_in(target) not in read:
                return depth
    return 0
