"""scikit-build-core, pointed at the target environment's torch.

A binary fits one build of torch, and an isolated build would otherwise compile against another.
"""

import os
import tarfile
import tempfile

import prerequisites
import progress
import target_torch
from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, list[str] | str]

TORCH_SETTING = "cmake.define.TORCHBLAME_TORCH_DIR"
_SOURCES = (
    *("CMakeLists.txt", "LICENSE", "README.md", "pyproject.toml"),
    *("anomaly", "bindings", "cmake", "cuda_assert", "exceptions", "include", "tools"),
)


def _checked_torch(settings: Settings | None) -> str | None:
    """The folder of the torch to build for. It exits with one line if the build cannot succeed."""
    if lack := prerequisites.missing():
        raise SystemExit(lack)
    folder = str((settings or {}).get(TORCH_SETTING, "")) or target_torch.find()
    if folder is None:
        return None
    if not os.path.exists(os.path.join(folder, "include", "ATen")):
        raise SystemExit(f"torchblame: {folder} is no torch with headers, which the build needs")
    if target_torch.minor_of(version := target_torch.version_in(folder)) < target_torch.OLDEST:
        raise SystemExit(f"torchblame: it needs torch 2.11 or later, and {folder} has {version}")
    return folder


def _pack_sources(path: str) -> None:
    """The package carries its own source, from which it can be built for any other torch."""

    def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if member.name.endswith("__pycache__") else member

    with tarfile.open(path, "w:gz") as archive:
        for name in _SOURCES:
            archive.add(name, f"torchblame/{name}", filter=anonymous)


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    requirements = build.get_requires_for_build_wheel(config_settings)
    if _checked_torch(config_settings) is None:
        progress.say("there is no torch here, so the build fetches one, which may be several GB")
        requirements.append(target_torch.requirement())
    return requirements


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    torch = _checked_torch(config_settings)
    if torch is None:
        raise SystemExit("torchblame: it is built against torch, and there is none: install it")
    progress.say(f"compiling for torch {target_torch.version_in(torch)}, which takes a few minutes")
    with tempfile.TemporaryDirectory() as scratch, progress.shown():
        _pack_sources(archive := os.path.join(scratch, "source.tar.gz"))
        ours: Settings = {TORCH_SETTING: torch, "cmake.define.TORCHBLAME_SOURCE_ARCHIVE": archive}
        return build.build_wheel(
            wheel_directory, (config_settings or {}) | ours, metadata_directory
        )
