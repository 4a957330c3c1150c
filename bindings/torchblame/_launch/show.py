"""``--show``, which prints a stored report or the log of a run."""

import io
import itertools
import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torchblame._launch.flags import BadUsage
from torchblame._launch.lint import lint_lines
from torchblame._launch.report_file import MAX_BYTES
from torchblame._launch.screen import say_in_one_line, wants_colour
from torchblame._reports.report import Report, render

_TOO_LARGE = f"larger than {MAX_BYTES >> 20} MiB, which no report is"
_STAMP = {"time": "{}", "event": "{}", "host": "on {}", "rank": "rank {}", "process": "process {}"}


def _parse(text: str) -> dict[str, Any]:
    if len(text) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON, so it is cut short or is no report ({error})") from None
    return Report.from_dict(data).to_dict()


def _is_entry(line: str) -> bool:
    try:
        return line.startswith("{") and bool(_parse(line))
    except (ValueError, RecursionError):
        return False


def _entries(lines: Iterator[str], name: str) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield _parse(line.lstrip("\0"))  # A crash of the machine leaves zeros.
        except (ValueError, RecursionError) as error:
            say_in_one_line(f"line {number} of {name} is left out: {error}")
            if len(line) > MAX_BYTES:
                raise


def _reports_in(stream: io.BufferedReader, name: str) -> Iterator[dict[str, Any]]:
    """A file is a log if one of its lines is a whole report. It is then read as it grows."""
    text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="replace")
    lines, head, size = iter(lambda: text.readline(MAX_BYTES + 1), ""), [], 0
    for line in lines:
        head.append(line)
        if _is_entry(line):
            yield from _entries(itertools.chain(head, lines), name)
            return
        if (size := size + len(line)) > MAX_BYTES:
            break
    yield _parse("".join(head))


def _text_of(data: dict[str, Any]) -> str:
    text = render(data, wants_colour(sys.stdout))
    stamp = [form.format(data[key]) for key, form in _STAMP.items() if data.get(key) is not None]
    # Rendering escapes control characters.
    return f"{render({'message': ', '.join(stamp) + ':'})}\n{text}\n" if stamp else text


def print_reports(reports: Iterable[dict[str, Any]], as_lint: bool) -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        for data in reports:
            print("\n".join(lint_lines(data)) if as_lint else _text_of(data), flush=True)
    except BrokenPipeError:  # Python would try to flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def show(path: str, as_lint: bool) -> None:
    name = "standard input" if path == "-" else path
    try:
        with open(0 if path == "-" else path, "rb") as stream:
            print_reports(_reports_in(stream, name), as_lint)
    except (OSError, ValueError, RecursionError) as error:
        raise BadUsage(f"cannot show {name}: {getattr(error, 'strerror', None) or error}") from None
