"""Builds one wheel for this CPython into dist/, with a binary for each release of torch."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import build_backend
import target_torch
import toolchain

RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0")

_TORCHS_LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
_NEEDED_OF_TORCH = re.compile(
    rf"torch/(include/.*|version\.py|lib/({'|'.join(_TORCHS_LIBRARIES)}))"
    r"|.*\.dist-info/(licenses/)?(third_party/(fmt|pybind11)/)?LICENSE"
)
_WORK = Path("build/dist").absolute()


def _module(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True)


def _release(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+", text):
        raise argparse.ArgumentTypeError(f"expected a release such as 2.13.0, got {text!r}")
    if target_torch.minor_of(text) < target_torch.OLDEST:
        raise argparse.ArgumentTypeError(f"{text} is older than 2.11")
    return text


def _fetch_torch(version: str, home: Path) -> None:
    """Takes only what a build reads. An install would bring gigabytes of CUDA along."""
    if home.exists():
        return
    with tempfile.TemporaryDirectory(dir=_WORK) as scratch:
        try:
            _module("pip", "download", "--quiet", "--no-deps", "-d", scratch, f"torch=={version}")
        except subprocess.CalledProcessError:
            raise SystemExit(f"pip could not fetch torch {version} for this Python") from None
        with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
            needed = filter(_NEEDED_OF_TORCH.fullmatch, wheel.namelist())
            wheel.extractall(Path(scratch, "needed"), needed)
        Path(scratch, "needed").rename(home)


def _build_into(tree: Path, home: Path, tools: toolchain.Toolchain) -> None:
    """Adds the files of a wheel for one torch. Only its binaries have new paths."""
    defines = {"CMAKE_PROJECT_INCLUDE": os.path.abspath("cmake/Manylinux.cmake"), **tools.defines}
    settings: build_backend.Settings = {
        build_backend.TORCH_SETTING: str(home / "torch"),
        "build-dir": str(home / f"build-{tools.platform}"),
        "install.strip": "true",
        **{f"cmake.define.{name}": value for name, value in defines.items()},
    }
    with tempfile.TemporaryDirectory() as scratch:
        name = build_backend.build_wheel(scratch, settings)
        with zipfile.ZipFile(Path(scratch, name)) as wheel:
            wheel.extractall(tree)


def _refuse_local_paths(tree: Path) -> None:
    for path in (*tree.rglob("*.so"), *tree.rglob("*.cmake")):
        if os.fsencode(_WORK) in path.read_bytes():
            raise SystemExit(f"{path.relative_to(tree)} refers to {_WORK}, which users do not have")


def _describe(tree: Path, newest: str, home: Path) -> None:
    (info,) = tree.glob("*.dist-info")
    # An empty environment gets the newest torch that is allowed, which must have a binary.
    required = "Requires-Dist: " + target_torch.requirement(target_torch.minor_of(newest))
    metadata = (info / "METADATA").read_text(encoding="utf-8")
    metadata = re.sub(r"(?m)^Requires-Dist: torch\b.*", required, metadata, count=1)
    (info / "METADATA").write_text(metadata, encoding="utf-8")
    # The binaries hold code from torch's headers and from libbacktrace.
    notices = [path.read_text(encoding="utf-8") for path in sorted(home.glob("*-info/**/LICENSE"))]
    notices.append(toolchain.of_host("include/backtrace.h").read_text().partition("*/")[0] + "*/")
    (info / "licenses/BUNDLED").write_text("\n\n".join(notices), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run dist", description=__doc__)
    parser.add_argument("versions", nargs="*", type=_release, metavar="TORCH_VERSION")
    parser.add_argument("--list", action="store_true", help="only print the releases")
    flags = parser.parse_args()
    versions = sorted(dict.fromkeys(flags.versions or RELEASES), key=target_torch.minor_of)
    if flags.list:
        print(*versions)
        return
    _WORK.mkdir(parents=True, exist_ok=True)
    tools = toolchain.get(_WORK / "toolchain")
    with tempfile.TemporaryDirectory(dir=_WORK) as scratch:
        tree = Path(scratch, "tree")
        for version in versions:
            print(f"==> Building for torch {version}", flush=True)
            home = _WORK / f"{sys.implementation.cache_tag}-torch{version}"
            _fetch_torch(version, home)
            _build_into(tree, home, tools)
        _refuse_local_paths(tree)
        _describe(tree, versions[-1], home)
        _module("wheel", "pack", "--dest-dir", scratch, tree)
        # torch has loaded its libraries and its own OpenMP by the time that ours is loaded.
        left_out = [f"--exclude={name}" for name in (*_TORCHS_LIBRARIES, "libgomp.so.1")]
        audit = ["auditwheel", "repair", "--plat", tools.platform, "--only-plat", *left_out]
        _module(*audit, "--wheel-dir", "dist", *Path(scratch).glob("*.whl"))


if __name__ == "__main__":
    main()
