"""How much more memory the process could use before the system would kill something."""

import contextlib
from pathlib import Path
from typing import NamedTuple

CGROUPS = Path("/sys/fs/cgroup")
# The files of a limit and of its usage, and the field of the cache that can go, in cgroups 2 and 1.
_VERSIONS = (
    ("memory.max", "memory.current", "\ninactive_file "),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "\ntotal_inactive_file "),
)


class Headroom(NamedTuple):
    """Both are in bytes."""

    left: int
    limit: int


def _field(text: str, name: str) -> int:
    return int(text.partition(name)[2].split(maxsplit=1)[0])


def _own_cgroups() -> list[Path]:
    """The innermost comes first. A container sees its own as the root, whatever its name."""
    with contextlib.suppress(OSError):
        rows = [row.split(":", 2) for row in Path("/proc/self/cgroup").read_text().splitlines()]
        paths = {controllers: path.lstrip("/") for _, controllers, path in rows}
        root = CGROUPS / "memory" if "memory" in paths else CGROUPS
        own = root / paths.get("memory", paths.get("", ""))
        return [own, *(each for each in own.parents if each.is_relative_to(root))]
    return [CGROUPS]


def headroom() -> Headroom | None:
    """That of the tightest limit, or None where the system does not tell."""
    found = []
    with contextlib.suppress(OSError, IndexError):
        machine = Path("/proc/meminfo").read_text()
        left = _field(machine, "MemAvailable:") * 1024
        found.append(Headroom(left, _field(machine, "MemTotal:") * 1024))
    for folder in _own_cgroups():
        for limit_file, usage_file, cache in _VERSIONS:
            with contextlib.suppress(OSError, ValueError, IndexError):  # No limit is "max".
                limit = int((folder / limit_file).read_text())
                if not found or limit < found[0].limit:
                    usage = int((folder / usage_file).read_text())
                    usage -= _field((folder / "memory.stat").read_text(), cache)
                    found.append(Headroom(max(limit - usage, 0), limit))
    return min(found, default=None)


def kills_in(counter: str) -> int | None:
    """How many processes the kernel has killed for lack of memory."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        return _field(Path(counter).read_text(), "\noom_kill ")
    return None


def counter_of_kills() -> str:
    """The file with that count for the process's cgroup, or else for the machine."""
    names = ("memory.events", "memory.oom_control")
    files = (str(folder / name) for folder in _own_cgroups() for name in names)
    return next((each for each in files if kills_in(each) is not None), "/proc/vmstat")
