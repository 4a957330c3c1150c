"""The file that ``--report`` names. Nothing here deletes a file, or overwrites another's."""

import glob
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Container
from pathlib import Path
from typing import Any

from torchblame._launch import STARTED
from torchblame._launch.locks import locked
from torchblame._launch.screen import say_in_one_line
from torchblame._reports.report import Report

MAX_BYTES = 4 * 1024 * 1024
_BEGINNING = b'{\n  "version": '


def own_rank() -> str | None:
    return os.environ.get("RANK") if "WORLD_SIZE" in os.environ else None


def is_specific(data: dict[str, Any]) -> bool:
    """False for what a launcher raises because a child of its has failed."""
    blame = data["blame"]
    return data["kind"] != "exception" or bool(blame.get("op")) or blame.get("module") is not None


def outranks(data: dict[str, Any], stored: dict[str, Any], is_final: bool) -> bool:
    """Whether a failure tells more than an earlier one. One that ``is_final`` ends the run."""
    if data["remote"]:
        return False
    return bool(stored.get("remote")) or (
        is_specific(data) and (is_final or not is_specific(stored))
    )


def write_atomically(path: Path, data: object) -> None:
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        draft.write_text(json.dumps(data, indent=2) + "\n", encoding="ascii")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _identity_of(path: Path) -> str:
    """It changes each time that the file is replaced or written to."""
    status = path.stat()
    return f"{status.st_ino}-{status.st_mtime_ns}"


def _json_in(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.stat().st_size <= MAX_BYTES else None


def _report_in(path: Path) -> dict[str, Any] | None:
    try:
        return Report.from_dict(_json_in(path)).to_dict()
    except (OSError, ValueError, RecursionError):
        return None


def _is_torn(path: Path) -> bool:
    """True for what may be left of a report. Any other file that is none is somebody else's."""
    try:
        _json_in(path)
    except (ValueError, RecursionError):
        content = path.read_bytes()
        is_scrap = b"{" not in content and b"[" not in content and path.suffix == ".json"
        return is_scrap or _BEGINNING.startswith(content[: len(_BEGINNING)])
    return False


def _is_recent(path: Path) -> bool:
    return STARTED <= path.stat().st_mtime <= time.time()


class ReportFile:
    """``NAME.json``, and beside it ``NAME.rankN.json`` for each rank that fails."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)

    def _for_rank(self, rank: object) -> Path:
        return self._path.with_name(f"{self._path.stem}.rank{rank}{self._path.suffix}")

    def _all(self) -> list[Path]:
        paths = self._path.parent.glob(glob.escape(self._path.stem) + ".rank*")
        ranks = (re.search(r"\d+", path.name[len(self._path.stem) :]) for path in paths)
        named = [self._path, *(self._for_rank(rank[0]) for rank in ranks if rank)]
        return [path for path in dict.fromkeys(named) if path.is_file()]

    def _free_name(self, path: Path, moment: float) -> Path:
        stem, stamp = self._path.stem, time.strftime("%Y%m%d-%H%M%S", time.localtime(moment))
        counts = (f"-{count}" if count > 1 else "" for count in itertools.count(1))
        names = (path.with_name(f"{stem}.{stamp}{each}{path.name[len(stem) :]}") for each in counts)
        return next(name for name in names if not os.path.lexists(name))

    def _set_aside(self, path: Path) -> None:
        path.rename(self._free_name(path, path.stat().st_mtime))

    def check_writable(self) -> None:
        if self._path.exists() and not self._path.is_file():
            raise OSError(0, "it is not a regular file")
        with tempfile.TemporaryFile(dir=self._path.parent):
            pass

    def set_earlier_reports_aside(self, only_rank: str | None = None) -> None:
        if not self._all():
            return
        with locked(self._path.parent, os.O_RDONLY):
            for path in self._all():
                is_due = only_rank is None or path == self._for_rank(only_rank)
                # A rank that was quicker to start may have failed already.
                if is_due and not _is_recent(path) and (_report_in(path) or _is_torn(path)):
                    self._set_aside(path)

    def set_own_reports_aside(self, own: Container[str]) -> None:
        with locked(self._path.parent, os.O_RDONLY):
            for path in self._all():
                if _identity_of(path) in own:
                    self._set_aside(path)

    def _put(self, path: Path, data: dict[str, Any], may_replace: bool) -> str:
        if path.exists() and not may_replace:
            if _report_in(path):
                self._set_aside(path)
            else:
                taken, path = path, self._free_name(path, time.time())
                say_in_one_line(f"{taken} is another program's file, so the report is in {path}")
        write_atomically(path, data)
        return _identity_of(path)

    def _peers_report(self, own: int) -> dict[str, Any] | None:
        """The stored report, if another rank has written it in our lifetime."""
        stored = _report_in(self._path)
        if stored is None or not _is_recent(self._path):
            return None
        if stored["kind"] == "hang":  # It is about all ranks.
            return stored
        rank = stored["blame"].get("rank")
        # One with our own rank is this rank's, or another job's.
        is_copy = rank not in (None, own) and _report_in(self._for_rank(rank)) == stored
        return stored if is_copy else None

    def store(self, data: dict[str, Any], is_best: bool, own: list[str]) -> None:
        """Stores a failure. ``own`` has the identities of this run's files, and gains the new."""

        def is_own(path: Path) -> bool:
            return path.exists() and _identity_of(path) in own

        self._path.parent.mkdir(parents=True, exist_ok=True)
        with locked(self._path.parent, os.O_RDONLY):
            rank, peers = data["blame"]["rank"], None
            if rank is not None:
                peers, of_rank = self._peers_report(rank), self._for_rank(rank)
                own.append(self._put(of_rank, data, is_own(of_rank)))
            if is_best and (peers is None or outranks(data, peers, is_final=False)):
                own.append(self._put(self._path, data, peers is not None or is_own(self._path)))
