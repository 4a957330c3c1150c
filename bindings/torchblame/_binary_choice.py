"""Picks the binary that fits this torch, and loads none.

A class of torch whose layout has changed would load cleanly and crash later.
"""

import importlib.util
import os
import re
import shlex
import sys
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parent
_BINARIES = _PACKAGE / "_binaries"
_OFFICIAL = "+official"


def build_name() -> str:
    """What makes binaries differ. `cmake/TorchBuild.cmake` gives their folders the same names."""
    # PyTorch's own builds of one commit differ only in headers for devices, which we do not use.
    version = re.sub(r"\+(cpu|xpu|cu\d+|rocm[\d.]+)$", _OFFICIAL, str(torch.__version__))
    name = f"{version}-{torch.version.git_version[:12]}"
    name += "-debug" if torch.version.debug else ""
    name += "" if torch.compiled_with_cxx11_abi() else "-old-abi"
    return re.sub(r"[^A-Za-z0-9.+-]", "_", name)


def _described(name: str) -> str:
    version, _, rest = name.partition("-")
    if version.endswith(_OFFICIAL):
        return f"{version.removesuffix(_OFFICIAL)} (PyTorch's own builds of {rest})"
    return f"{version} ({rest})"


def _build_command() -> str:
    if importlib.util.find_spec("pip") is None:  # uv makes environments without it.
        install = ["uv", "pip", "install", "--python", sys.executable, "--reinstall", "--no-cache"]
    else:
        install = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-cache-dir"]
    folder = os.path.dirname(torch.__file__)
    setting = f"--config-settings=cmake.define.TORCHBLAME_TORCH_DIR={folder}"
    return shlex.join([*install, "--no-deps", setting, str(_PACKAGE / "source.tar.gz")])


def binary_folder() -> str:
    """Raises ImportError, with the command that builds a binary, if there is none that fits."""
    name = build_name()
    # pip can leave an empty folder behind.
    present = sorted(library.parent.name for library in _BINARIES.glob("*/libtorchblame.so"))
    if name in present:
        return str(_BINARIES / name)
    if sys.platform != "linux":
        raise ImportError("torchblame watches programs only on Linux; here it only shows reports")
    built_for = f"torch {', '.join(map(_described, present))}" if present else "showing reports"
    raise ImportError(
        f"torchblame was built for {built_for}, but this is torch {torch.__version__} "
        f"({name.partition('-')[2]}). This builds it for your torch, in a few minutes: "
        + _build_command()
    )
