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
_MAX_LEFT_BEHIND = 32
_SECONDS_KEPT = 14 * 24 * 3600
_SECONDS_FOR_SIGN_OF_LIFE = 0.5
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


def _namespace() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid")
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
        identity = _boot(), _namespace(), status.birth if status else None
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
        return not self.about.is_of_this_boot or self.about.namespace == _namespace()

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

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def _is_own(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()


def _paths(run: str) -> Iterator[Path]:
    for folder in folders():
        with contextlib.suppress(OSError):
            names = [name for name in os.listdir(folder) if name.startswith(_PREFIX + run)]
            yield from (Path(folder, name) for name in names if name.endswith(_SUFFIX))


def records_of(run: str = "") -> list[Record]:
    """This user's records, of one run or of all."""
    return list(filter(None, map(Record.read, _paths(run))))


def remove_old_records() -> None:
    """Only the latest few of the dead stay, for `--last`."""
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
            with contextlib.suppress(OSError):
                path.unlink()
