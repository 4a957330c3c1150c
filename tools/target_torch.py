"""Finds the torch that a build from source will run with, and says which torch it requires."""

import argparse
import functools
import os
import runpy
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

OLDEST, NEWEST = (2, 11), (2, 15)

_PROBE = Path(__file__).parent.parent / "cmake" / "probe_torch.py"


def requirement(newest: tuple[int, int] = NEWEST) -> str:
    """It admits a vendor's `2.11.0a0` too, so that installing us does not replace that."""
    return f"torch>={OLDEST[0]}.{OLDEST[1]}.0.dev0,<{newest[0]}.{newest[1] + 1}"


def version_in(folder: str) -> str:
    return str(runpy.run_path(os.path.join(folder, "version.py"))["__version__"])


def minor_of(version: str) -> tuple[int, int]:
    major, minor, *_ = version.split(".")
    return int(major), int(minor)


def _output(*command: str | Path, env: Mapping[str, str], cwd: Path | None = None) -> str | None:
    done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    return done.stdout.splitlines()[-1] if done.returncode == 0 else None


def _torch_of_uvs_target() -> str | None:
    """uv builds in an environment of its own, so we ask it again which one it installs into."""
    parent = Path("/proc", str(os.getppid()))
    try:
        uv = (parent / "exe").readlink()
        if uv.name != "uv":
            return None
        words, variables = (
            os.fsdecode((parent / name).read_bytes()).split("\0") for name in ("cmdline", "environ")
        )
        folder = (parent / "cwd").readlink()
    except OSError:
        return None
    environment = dict(each.split("=", 1) for each in variables if "=" in each)
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-p", "--python", nargs=1, default=[])
    parser.add_argument("--system", action="store_const", const=["--system"], default=[])
    flags, _ = parser.parse_known_args(words[1:])
    find = [*flags.system, *(flags.python or environment.get("UV_PYTHON", "").split("\0"))]
    python = _output(uv, "python", "find", *filter(None, find), env=environment, cwd=folder)
    return python and _output(python, _PROBE, env=environment, cwd=folder)


@functools.cache
def find() -> str | None:
    """The folder of the target environment's torch, or else of the build's own."""
    # pip isolates a build through these two variables alone.
    unisolated = {
        k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONNOUSERSITE")
    }
    return (
        _torch_of_uvs_target()
        or _output(sys.executable, _PROBE, env=unisolated)
        or _output(sys.executable, _PROBE, env=os.environ)
    )


def dynamic_metadata(field: str, settings: Mapping[str, object]) -> list[str]:
    """A torch that is newer than we know is admitted too, so that it is not replaced."""
    found = find()
    return [requirement(NEWEST if found is None else max(NEWEST, minor_of(version_in(found))))]
