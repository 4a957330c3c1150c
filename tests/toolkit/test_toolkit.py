"""Our kernels and prototypes against the real CUDA Toolkit. Nothing here runs on a GPU."""

import ctypes
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support import ROOT
from torchblame._extension import C

ARCHITECTURES = (75, 90, 120)
SOURCES = {
    "built-in": "".join(
        (ROOT / "cuda_assert/kernels" / name).read_text()
        for name in ("kernel_abi.h", "elementwise.cuh", "kernels.cu", "scan.cu")
    ),
    "predicate": C.predicate_program(
        "template <class T> __device__ bool close(T a, T b, T tolerance) "
        "{ return std::isfinite(a) && std::abs(a - b) <= max(tolerance, sqrt(fabs(b))); }",
        [("tolerance", 0.5)],
    ),
}


def find(relative):
    """A file of the toolkit that pip installed, or else of the machine's."""
    homes = [
        Path(sysconfig.get_path("purelib"), "nvidia/cu13"),
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")),
    ]
    if nvcc := shutil.which("nvcc"):
        homes.append(Path(nvcc).resolve().parents[1])
    for home in homes:
        if found := sorted(home.glob(relative)):
            return found[0]
    missing = pytest.fail if os.environ.get("TORCHBLAME_REQUIRE_CUDA_TOOLS") else pytest.skip
    return missing(f"no CUDA Toolkit with {relative}")


def nvcc(folder, source, *flags):
    (folder / "in.cu").write_text(source)
    subprocess.run(
        [find("bin/nvcc"), "-std=c++17", *flags, "in.cu", "-o", "out"], cwd=folder, check=True
    )
    return (folder / "out").read_bytes()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", SOURCES)
def test_compiles_with_nvcc_and_nvrtc(name, architecture, tmp_path):
    assert nvcc(tmp_path, SOURCES[name], "-cubin", f"-arch=sm_{architecture}").startswith(
        b"\x7fELF"
    )
    ctypes.CDLL(find("lib*/libnvrtc-builtins.so.1?.*"))
    nvrtc, program = ctypes.CDLL(find("lib*/libnvrtc.so.1?")), ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCES[name].encode(), b"in.cu", 0, None, None)
    flags = f"--gpu-architecture=sm_{architecture} --std=c++17 -default-device --fmad=false"
    result = nvrtc.nvrtcCompileProgram(program, 4, (ctypes.c_char_p * 4)(*flags.encode().split()))
    output = ctypes.create_string_buffer(1 << 22)
    (nvrtc.nvrtcGetProgramLog if result else nvrtc.nvrtcGetCUBIN)(program, output)
    assert output.value.startswith(b"\x7fELF"), output.value.decode()


@pytest.mark.parametrize("name", SOURCES)
def test_the_record_is_fenced_before_a_trap(name, tmp_path):
    ptx = nvcc(tmp_path, SOURCES[name], "-ptx", "-arch=sm_90").decode()
    kernels = [kernel for kernel in ptx.split(".entry")[1:] if "trap;" in kernel]
    assert len(kernels) == (3 if name == "built-in" else 1)
    for kernel in kernels:
        events = "".join(
            {"st": "S", "me": "F", "fe": "F", "tr": "T"}[match[:2]]
            for match in re.findall(
                r"st\.(?:volatile|relaxed\.sys)|membar\.sys|fence\.sc\.sys|trap;", kernel
            )
        )
        assert "SSSSFSF" in events[: events.index("T")], events  # Record, fence, ready word, fence.


def test_our_prototypes_match_the_headers():
    folders = [
        f"-I{folder}"
        for folder in (ROOT, find("include/cuda.h").parent, find("include/nvrtc.h").parent)
    ]
    subprocess.run(
        [
            "c++",
            "-std=c++20",
            "-fsyntax-only",
            *folders,
            "-xc++",
            ROOT / "tests/toolkit/prototypes.cu",
        ],
        check=True,
    )
