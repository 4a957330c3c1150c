"""Controls the stub of CUDA, which must have been preloaded: see ``./run cuda-stub``."""

import ctypes

import torch

library = ctypes.CDLL("libcuda.so.1")
library.stub_get.restype = ctypes.c_long
library.stub_readable.restype = ctypes.c_void_p

COUNTERS = (
    "torch_launches",
    "our_launches",
    "bytes_read",
    "our_waits",
    "torch_waits",
    "bytes_to_host",
    "races",
)

# cuDNN would need a stub of its own.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)

drain, kill = library.stub_drain, library.stub_kill


def configure(name, value=1):
    library.stub_set(name.encode(), ctypes.c_long(value))


def counts_of(work):
    """How much each counter has grown while ``work`` ran."""
    before = {name: library.stub_get(name.encode()) for name in COUNTERS}
    work()
    return {name: library.stub_get(name.encode()) - before[name] for name in COUNTERS}
