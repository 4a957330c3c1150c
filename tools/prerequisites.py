"""Says in one line what a build from source lacks, before anything is fetched or compiled."""

import os
import platform
import shlex
import shutil
import sys
import sysconfig

# For each family of distributions: its command, and its packages of g++ and of Python's headers.
_PACKAGES = {
    "debian": ("apt-get install", "g++", "python3.{minor}-dev"),
    "fedora": ("dnf install", "gcc-c++", "python3.{minor}-devel"),
    "suse": ("zypper install", "gcc-c++", "python3{minor}-devel"),
    "arch": ("pacman -S", "gcc", "python"),
}


def _family() -> str | None:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return None
    names = f"{release['ID']} {release.get('ID_LIKE', '')}".split()
    return next((name for name in names if name in _PACKAGES), None)


def _has_compiler() -> bool:
    chosen = shlex.split(os.environ.get("CXX", ""))[:1]
    return any(map(shutil.which, chosen or ("c++", "g++", "clang++")))


def missing() -> str | None:
    family = _family()
    command, compiler, headers = _PACKAGES[family or "debian"]
    lacking = {}
    if not _has_compiler():
        chosen = f" (CXX is {os.environ['CXX']})" if os.environ.get("CXX") else ""
        lacking[f"a C++ compiler{chosen}"] = compiler
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        lacking["Python's headers"] = headers.format(minor=sys.version_info.minor)
    if not lacking:
        return None
    return (
        f"torchblame: building from source needs {' and '.join(lacking)}; "
        f"{'run' if family else 'on Debian that is'}: {command} {' '.join(lacking.values())}"
    )
