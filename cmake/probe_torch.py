"""Prints the folder, version and C++ ABI of this interpreter's torch, as a CMake list."""

import os

import torch

print(
    os.path.dirname(torch.__file__),
    torch.__version__,
    int(torch.compiled_with_cxx11_abi()),
    sep=";",
)
