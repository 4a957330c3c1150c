"""scikit-build-core, pointed at the target environment's torch.

The binary fits one build of torch, and an isolated build would otherwise compile against another.
"""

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


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    torch = [] if target_torch.find() else [target_torch.SUPPORTED]
    return [*build.get_requires_for_build_wheel(config_settings), *torch]


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    found = target_torch.find()
    if found is None:
        raise SystemExit("torchblame is built against torch, which cannot be imported: install it")
    settings: Settings = {**(config_settings or {}), "cmake.define.TORCHBLAME_TORCH": found}
    return build.build_wheel(wheel_directory, settings, metadata_directory)
