"""The files in which the processes of all runs keep their records. Reading them needs no torch."""

import contextlib
import functools
import json
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

_PREFIX, _SUFFIX = "torchblame-", ".record"
_LEFT = ".left"  # A rank that ends before its peers leaves its record to them under this name.
_PEERS = ".peers"  # A stalled rank keeps here what it has heard from other machines.
_MAX_LEFT_BEHIND = 32
_SECONDS_KEPT = 14 * 24 * 3600
_SECONDS_FOR_SIGN_OF_LIFE = 0.5
_SECONDS_TO_JOIN = 1  # The ranks of a job come out of its making at about the same time.
_PF_EXITING = 4


def folders() -> list[str]:
    """A record goes into the first of these that is on a suitable disk."""
    named = filter(None, (os.environ.get(name) for name in ("TMPDIR", "TEMP", "TMP")))
    return list(dict.fromkeys([*map(os.path.abspath, named), "/tmp", "/dev/shm"]))


def name_for(run: str) -> str:
    return f"{_PREFIX}{run}-{os.getpid()}-{os.urandom(2).hex()}{_SUFFIX}"


def job_of_process() -> str:
    """It is the same for all ranks of a job that a launcher has started, and else empty."""
    names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    return " ".join(os.environ.get(name, "") for name in names) if "RANK" in os.environ else ""


@functools.cache
def _boot() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def namespace_of(kind: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/ns/{kind}")
    return ""


class _Status(NamedTuple):
    birth: str  # This tells a process from a later one with its number.
    is_exiting: bool
    signal: int  # This has ended it.


def _status_of(process: int) -> _Status | None:
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        is_exiting = fields[0] in b"ZX" or bool(int(fields[6]) & _PF_EXITING)
        return _Status(fields[19].decode(), is_exiting, int(fields[49]) & 0x7F if is_exiting else 0)
    return None


@dataclass(frozen=True)
class About:
    """Which process of which run a record belongs to."""

    run: str
    job: str
    started_in: str  # This is the folder of the run's first process.
    started: float  # These two are the same moment, on the wall and on the record's clock.
    started_on_clock: float
    counter_of_kills: str
    boot: str
    namespace: str
    birth: str | None

    @classmethod
    def of_process(cls, run: str, started_in: str, started: float, counter: str) -> Self:
        on_clock = time.monotonic() - (time.time() - started)
        status = _status_of(os.getpid())
        identity = _boot(), namespace_of("pid"), status.birth if status else None
        return cls(run, job_of_process(), started_in, started, on_clock, counter, *identity)

    @property
    def is_of_this_boot(self) -> bool:
        return self.boot == _boot()


@dataclass(frozen=True)
class Record:
    path: Path
    content: bytes
    about: About
    search: bytes
    process: int
    is_first_process: bool
    is_worker: bool
    is_rank: bool
    has_trained: bool
    signal: int  # It is 0 if no handler has run.
    ended_at: float  # Without a signal this is the last sign of life.
    active_at: float
    size: int
    kills_for_memory: int
    job: bytes  # This and the next four are set for a rank that has peers.
    rank: int
    ranks: int
    joined_at: float
    has_left: bool
    has_timed_out: bool  # It has aborted because a wait for other ranks has.
    has_account: bool
    seen_at: float  # A process that stands still was last looked at then.

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """The record may be half made or of another release, and the reader out of memory."""
        try:
            from torchblame import _deaths

            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                if not _is_own(os.fstat(file.fileno())):
                    return None
                content = file.read(_deaths.RECORD_BYTES + 1)
            fields = _deaths.summarise(content)
            return cls(path, content, About(**json.loads(fields.pop("about"))), **fields)
        except (OSError, ValueError, TypeError, ImportError, MemoryError):
            return None

    @property
    def wall_time(self) -> float:
        return self.about.started + self.ended_at - self.about.started_on_clock

    @property
    def is_in_sight(self) -> bool:
        """False for the record of another container, whose processes we cannot see."""
        return not self.about.is_of_this_boot or self.about.namespace == namespace_of("pid")

    def _status(self) -> _Status | None:
        status = _status_of(self.process)
        return status if status and status.birth == self.about.birth else None

    def signal_of_zombie(self) -> int:
        """The kernel tells what has ended a process until its parent has waited for it."""
        status = self._status() if self.about.is_of_this_boot and self.is_in_sight else None
        return status.signal if status else 0

    def is_dead(self) -> bool:
        if not self.about.is_of_this_boot:
            return True
        if self.is_in_sight:
            status = self._status()
            return self.about.birth is not None and (status is None or status.is_exiting)
        time.sleep(_SECONDS_FOR_SIGN_OF_LIFE)
        later = self.read(self.path)
        return later is not None and later.content == self.content

    @property
    def file_of_peers(self) -> Path:
        return self.path.with_suffix(_PEERS)

    def leave_to_peers(self) -> None:
        with contextlib.suppress(OSError):
            os.link(self.path, self.path.with_suffix(_LEFT))

    def remove(self) -> None:
        _remove(self.path)


def _remove(path: Path) -> None:
    for each in (path, path.with_suffix(_PEERS)):
        with contextlib.suppress(OSError):
            each.unlink()


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _paths(run: str, suffix: str = _SUFFIX) -> Iterator[Path]:
    for folder in folders():
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(folder) if name.startswith(_PREFIX + run)]
            yield from (Path(folder, name) for name in names if name.endswith(suffix))


def records_of(run: str = "") -> list[Record]:
    """This user's records, of one run or of all."""
    return list(filter(None, map(Record.read, _paths(run))))


def records_of_process(run: str, process: int) -> list[Record]:
    return records_of(f"{run}-{process}-")


def _left_records() -> list[Record]:
    return list(filter(None, map(Record.read, _paths("", _LEFT))))


def records_of_job(own: Record) -> dict[int, Record]:
    """Those of the ranks on this machine. An earlier job may have had the same address."""
    found = (
        each
        for each in (*records_of(), *_left_records())
        if each.job == own.job and each.about.boot == own.about.boot and each.is_in_sight
        if each.ended_at >= own.joined_at - _SECONDS_TO_JOIN or not each.is_dead()
    )
    return {each.rank: each for each in (*sorted(found, key=lambda each: each.joined_at), own)}


def remove_left_records() -> None:
    """They are needed for as long as a rank of their job still runs."""
    left = _left_records()
    running = (each for each in (records_of() if left else ()) if each.job and not each.has_left)
    needed = {each.job for each in running if not each.is_in_sight or not each.is_dead()}
    for record in left:
        if record.job not in needed:
            _remove(record.path)


def remove_old_records() -> None:
    """Only the latest few of the dead stay, for `--last`."""
    remove_left_records()
    ages = {}
    for path in _paths(""):
        with contextlib.suppress(OSError):
            if _is_own(status := path.lstat()):
                ages[path] = time.time() - status.st_mtime
    if len(ages) <= _MAX_LEFT_BEHIND and max(ages.values(), default=0) < _SECONDS_KEPT:
        return
    dead = 0
    for path in sorted(ages, key=ages.__getitem__):
        record = Record.read(path)
        if record and record.is_in_sight and not record.is_dead():
            continue
        dead += bool(record and record.is_in_sight)
        is_surplus = record and record.is_in_sight and dead > _MAX_LEFT_BEHIND
        if is_surplus or ages[path] > _SECONDS_KEPT:
            _remove(path)
