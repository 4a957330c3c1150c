"""The source behind a position in running code, as long as its file still holds that."""

import ast
import dis
import functools
import itertools
import linecache
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from torchblame._util.quiet import without_warnings

Position = tuple[int | None, ...]  # It has the first and last line, and then their columns.

_MAX_EXPRESSION = 20_000
_CLOCK_SLACK = 2.0


def position_at(code: CodeType, offset: int) -> Position:
    return next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)


@functools.cache
def _process_start() -> float:
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age - _CLOCK_SLACK


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=8)
def _compiled_anew(file: str, _changed_at: float) -> list[CodeType]:
    try:
        with without_warnings():
            return list(_nested(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _terms(code: CodeType, line: int | None) -> set[str]:
    """The names, constants and operators of one line."""
    return {
        each.argrepr or repr(each.arg)  # CPython 3.14 has small integers only as the argument.
        for each in dis.get_instructions(code)
        if each.positions and each.positions.lineno == line
        if each.opname.startswith(("LOAD_", "BINARY_OP")) and not isinstance(each.argval, CodeType)
    }


def has_changed(code: CodeType, position: Position) -> bool:
    """True if the file has been written since the process began, and has other code there now."""
    try:
        changed_at = os.stat(code.co_filename).st_ctime
        if changed_at < _process_start():
            return False
        versions = _compiled_anew(code.co_filename, changed_at)
    except OSError:
        return False
    # pytest and type checkers add code to a line as they load it, but they take none away.
    running = _terms(code, position[0])
    return not any(
        position in set(version.co_positions()) and _terms(version, position[0]) <= running
        for version in versions
        if version.co_qualname == code.co_qualname
    )


def expression_at(file: str, position: Position) -> ast.expr | None:
    line, end_line, column, end_column = position
    if line is None or end_line is None or column is None:
        return None
    rows = [row.encode() for row in linecache.getlines(file)[line - 1 : end_line]]
    if not rows or sum(map(len, rows)) > _MAX_EXPRESSION:
        return None
    rows[-1] = rows[-1][:end_column]
    try:
        with without_warnings():
            text = b"".join(rows)[column:]
            # An assignment such as `x += y` has the position of its whole statement.
            (statement,) = ast.parse(b"(" + text + b"\n)" if len(rows) > 1 else text).body
    except (SyntaxError, ValueError, RecursionError):
        return None
    if isinstance(statement, ast.AugAssign):
        return ast.BinOp(statement.target, statement.op, statement.value)
    return statement.value if isinstance(statement, ast.Expr) else None
