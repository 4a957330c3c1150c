"""The error file of torch elastic, from which torchrun names the root cause of a failed job."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from torchblame._launch.report_file import write_atomically
from torchblame._reports.report import note_text


def _is_at_fault(data: dict[str, Any]) -> bool:
    return not data["remote"] and not (data["evidence"]["error"] or {}).get("peer_has_stopped")


def leave_error_file(data: dict[str, Any]) -> None:
    """Adds to what torch's `record` may have written there already."""
    name = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not name or not _is_at_fault(data):
        return
    # The rank has printed the whole report, and the summary only points to it.
    path, text, blame = Path(name), note_text({"message": data["message"]}), data["blame"]
    if blame["line"]:
        text += f"\n  {blame['file']}:{blame['line']} in {blame['function']}"
    # torchrun blames the earliest time in whole seconds, and the other ranks fail within the same.
    details = {"py_callstack": text, "timestamp": str(int(time.time()) - 1)}
    content = {"message": {"message": text, "extraInfo": details}}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        if path.exists():
            content = json.loads(path.read_bytes())
            recorded: Any = content["message"]["extraInfo"]
            recorded["py_callstack"] += f"\n{text}"
            recorded["timestamp"] = str(int(recorded["timestamp"]) - 1)
        write_atomically(path, content)
