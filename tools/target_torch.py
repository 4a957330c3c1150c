"""Finds the torch that the wheel will run with, and makes the wheel require it."""

import functools
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

SUPPORTED = "torch>=2.11,<2.16"

_PROBE = Path(__file__).parent.parent / "cmake" / "probe_torch.py"


def _probe(environment: Mapping[str, str]) -> str | None:
    done = subprocess.run(
        [sys.executable, "-W", "ignore", _PROBE], env=environment, capture_output=True, text=True
    )
    return done.stdout.splitlines()[-1] if done.returncode == 0 else None


@functools.cache
def find() -> str | None:
    """What the probe prints, for the target environment's torch or else the build's own."""
    # pip isolates a build through these two variables alone.
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    return _probe({k: v for k, v in os.environ.items() if k not in isolation}) or _probe(os.environ)


def dynamic_metadata(field: str, settings: Mapping[str, object]) -> list[str]:
    found = find()
    return [SUPPORTED if found is None else "torch==" + found.split(";")[1].partition("+")[0]]
