"""A report as lintrunner's JSON lines."""

import json
from collections.abc import Iterator
from typing import Any

from torchblame._reports.report import render


def _line(place: dict[str, Any], severity: str, name: str, description: str) -> str:
    column, source = place.get("column"), place.get("source")
    char = None
    if column is not None and source is not None:  # Ours count bytes from 0.
        char = len(source.encode(errors="replace")[:column].decode(errors="ignore")) + 1
    return json.dumps(
        {
            "path": place.get("file"),
            "line": place.get("line"),
            "char": char,
            "code": "TORCHBLAME",
            "severity": severity,
            "name": name,
            "original": None,
            "replacement": None,
            "description": description,
        }
    )


def lint_lines(data: dict[str, Any]) -> Iterator[str]:
    """An error at the blamed line, then advice at each related one."""
    name = data.get("code") or data["kind"]
    yield _line(data["blame"], "error", name, render(data))
    for place in (data.get("related") or [])[:256]:
        label = render({"message": place.get("label") or ""})  # Escapes control characters.
        yield _line(place, "advice", name, label)
