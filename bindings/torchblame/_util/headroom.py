"""How much more memory the process could use before the system would kill something."""

import contextlib
from pathlib import Path

# The files of a container's limit, its usage and its statistics, in cgroups 2 and 1.
_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def _field(text: str, name: str) -> int:
    return int(text.partition(name)[2].split(maxsplit=1)[0])


def _own_cgroups() -> list[Path]:
    root = Path("/sys/fs/cgroup")
    with contextlib.suppress(OSError):
        own = root / Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
        return [own, *(each for each in own.parents if each.is_relative_to(root))]
    return [root]


def headroom() -> int | None:
    """The result is in bytes, and None where the system does not tell."""
    left = []
    with contextlib.suppress(OSError, IndexError):
        left.append(_field(Path("/proc/meminfo").read_text(), "MemAvailable:") * 1024)
    for folder in _own_cgroups():
        for names in _CGROUPS:
            with contextlib.suppress(OSError, ValueError, IndexError):  # No limit is "max".
                limit, usage, statistics = ((folder / name).read_text() for name in names)
                left.append(int(limit) - int(usage) + _field(statistics, "inactive_file "))
    return min(left, default=None)
