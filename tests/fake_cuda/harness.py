"""Import this first: it gives a CPU-only torch "cuda" tensors on the test-only driver."""

import ctypes
import os
from pathlib import Path

_FOLDER = Path(os.environ["TORCHBLAME_BUILD"], "fake_cuda")

driver = ctypes.CDLL(_FOLDER / "libcuda.so.1", ctypes.RTLD_GLOBAL)
ctypes.CDLL(_FOLDER / "libnvrtc.so.13")
_shim = ctypes.CDLL(_FOLDER / "libfake_shim.so")

import torch  # noqa: E402

torch.cuda._initialized = True
torch.cuda.is_available = lambda: False  # Or torch's Python would call what this build lacks.

use_stream = _shim.fake_cuda_use_stream
waits, launches, drain = driver.fake_cuda_waits, driver.fake_cuda_launches, driver.fake_cuda_drain


def hold(stream=0):
    driver.fake_cuda_hold(stream, True)


def release(stream=0):
    driver.fake_cuda_hold(stream, False)


def configure(name, value=1):
    driver.fake_cuda_set(name.encode(), value)


def first_byte(tensor):
    """Reads device memory, even after the context has died."""
    return driver.fake_cuda_peek(ctypes.c_void_p(tensor.data_ptr()))
