"""Reads and writes stored reports."""

import fcntl
import glob
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

MAX_BYTES = 4 * 1024 * 1024


def read(path: Path) -> Any:
    """The JSON in a file. Raises OSError, or ValueError with the cause."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"larger than {MAX_BYTES >> 20} MiB, which no report is")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not valid JSON, so it is cut short or is no report ({error})") from None


def _write_atomically(path: Path, data: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(data, indent=2) + "\n", encoding="ascii")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_specific(data: dict[str, Any]) -> bool:
    """False for what a launcher raises because a child of its has failed."""
    blame = data["blame"]
    return data["kind"] != "exception" or blame["op"] is not None or blame["module"] is not None


class ReportFile:
    """``NAME.json``, and beside it ``NAME.rankN.json`` for each rank that fails."""

    def __init__(self, path: str, stale: str | None = None) -> None:
        """A file with the identity ``stale`` is an earlier run's, and counts as absent."""
        self._path, self._stale = Path(path), stale

    def identity(self) -> str | None:
        """It changes each time that the file is replaced."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return f"{status.st_ino}-{status.st_mtime_ns}"

    def _for_rank(self, rank: object) -> Path:
        return self._path.with_name(f"{self._path.stem}.rank{rank}{self._path.suffix}")

    def check_writable(self) -> None:
        if self._path.exists() and not self._path.is_file():
            raise OSError(0, "it is not a regular file")
        with tempfile.TemporaryFile(dir=self._path.parent):
            pass

    def remove(self, only_rank: str | None = None) -> None:
        if only_rank is not None:
            self._for_rank(only_rank).unlink(missing_ok=True)
            return
        self._path.unlink(missing_ok=True)
        for path in self._path.parent.glob(glob.escape(self._path.stem) + ".rank*"):
            rank = re.search(r"\d+", path.name[len(self._path.stem) :])
            if rank and path == self._for_rank(rank[0]):
                path.unlink(missing_ok=True)

    def current(self) -> dict[str, Any] | None:
        if self.identity() == self._stale:
            return None
        try:
            data: dict[str, Any] = read(self._path)
        except (OSError, ValueError):
            return None
        return data

    def offer(self, data: dict[str, Any], is_final: bool = False) -> None:
        """Stores a failure, unless another process of the run has stored a more telling one."""
        if data["blame"]["rank"] is not None:
            _write_atomically(self._for_rank(data["blame"]["rank"]), data)
        folder = os.open(self._path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            stored = self.current()
            outranks = stored is None or (
                not data["remote"]
                and (
                    stored["remote"]
                    or (is_specific(data) and (is_final or not is_specific(stored)))
                )
            )
            if outranks:
                _write_atomically(self._path, data)
        finally:
            os.close(folder)
