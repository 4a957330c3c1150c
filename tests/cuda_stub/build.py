"""Builds the stub for the installed CUDA wheel of torch: ``python build.py FOLDER``.

It is one library, which is preloaded, and stands in for the driver, the runtime and cuBLAS.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def imported_symbols(libraries):
    listed = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    return set(re.findall(r" U ((?:__)?cuda[A-Z]\w*|cublas\w*)", listed))


def build(folder):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if not (torch / "lib/libtorch_cuda.so").exists():
        sys.exit(f"the stub needs a CUDA wheel of torch, and {torch} is not one")
    folder.mkdir(parents=True, exist_ok=True)
    rest = folder / "rest.cpp"
    rest.write_text(
        "".join(
            f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n'
            for name in sorted(imported_symbols(torch.glob("lib/lib*.so")))
        )
    )
    sources = [*HERE.glob("native/*.cpp"), HERE / "native/properties.cu", rest]
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    folders = [f"-I{HERE.parents[1]}", f"-I{torch.parent}/nvidia/cu13/include"]
    subprocess.run(
        ["c++", *flags, *folders, "-xc++", *sources, "-o", folder / "libcuda.so.1"], check=True
    )


if __name__ == "__main__":
    build(Path(sys.argv[1]))
