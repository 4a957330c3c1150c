"""A compiler whose binaries run wherever torch's own wheels do, which is on manylinux_2_28."""

import platform
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

_PREFIX = "x86_64-conda-linux-gnu"
_ENVIRONMENTS = {
    "compiler": ["gxx_linux-64=12", "sysroot_linux-64=2.28"],
    "oldest": ["--no-deps", "libstdcxx-ng=8"],
}


@dataclass(frozen=True)
class Toolchain:
    platform: str = "auto"  # auditwheel then finds the oldest that the binaries allow.
    defines: dict[str, str] = field(default_factory=dict)


def of_host(name: str) -> Path:
    """A file that came with this machine's own compiler."""
    found = Path(subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip())
    if not found.is_absolute():
        raise SystemExit(f"the wheel needs {name}, which comes with Debian's and Ubuntu's g++")
    return found


def get(folder: Path) -> Toolchain:
    """Fetches it from conda-forge into ``folder``. Without micromamba, it is the host's own."""
    if shutil.which("micromamba") is None or platform.machine() != "x86_64":
        print("Without micromamba on x86-64, the wheel fits only systems as new as this one.")
        return Toolchain()
    for name, packages in _ENVIRONMENTS.items():
        if not (folder / name / "lib/libstdc++.so.6").exists():
            create = ["micromamba", "create", "--quiet", "--yes", "--prefix", str(folder / name)]
            subprocess.run(
                [*create, "--override-channels", "-c", "conda-forge", *packages], check=True
            )
    # Reports in C++ programs need libbacktrace, which conda-forge's compiler comes without.
    system = folder / "compiler" / _PREFIX / "sysroot/usr"
    shutil.copy2(of_host("include/backtrace.h"), system / "include")
    shutil.copy2(of_host("libbacktrace.a"), system / "lib64")
    # That compiler would make each binary search its own folder for libraries.
    for specs in folder.glob("compiler/lib/gcc/*/*/specs"):
        specs.write_text(specs.read_text().replace(f"-rpath {folder}/compiler/lib", ""))
    defines = {
        "CMAKE_CXX_COMPILER": str(folder / "compiler/bin" / f"{_PREFIX}-g++"),
        "TORCHBLAME_TOOLCHAIN": str(folder),
    }
    return Toolchain("manylinux_2_28_x86_64", defines)
