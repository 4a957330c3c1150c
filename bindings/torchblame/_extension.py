"""Loads the extension, once it is sure that this is the torch that it was built for.

No other file imports ``_C``, so nothing can load it past this test.
"""

import sys

import torch

from torchblame._built_for import CXX11_ABI, TORCH_VERSION

# A class whose layout has changed would load cleanly and crash later.
if (str(torch.__version__), torch.compiled_with_cxx11_abi()) != (TORCH_VERSION, bool(CXX11_ABI)):
    raise ImportError(
        f"torchblame was built for torch {TORCH_VERSION} (C++11 ABI {CXX11_ABI}), but this is "
        f"torch {torch.__version__} (C++11 ABI {int(torch.compiled_with_cxx11_abi())}). "
        f"Rebuild it from its source folder: {sys.executable} -m pip install "
        "--force-reinstall --no-deps --no-cache-dir ."
    )

from torchblame import _C

C = _C
