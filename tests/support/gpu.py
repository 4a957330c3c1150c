"""What lets one test run on a card and on the stub."""

import os
import subprocess
import sys
import textwrap

import pytest
import torch

from support import ROOT

ON_STUB = "TORCHBLAME_CUDA_STUB" in os.environ
LONG_KERNEL = 1_000_000_000  # It counts clock cycles.

if ON_STUB:
    import cuda_stub as stub
    import cuda_stub.values

    cuda_stub.values.install()
else:
    stub = None

needs_stub = pytest.mark.skipif(not ON_STUB, reason="a card cannot be made to do this")
needs_card = pytest.mark.skipif(ON_STUB, reason="the stub has no Triton, cuDNN, NCCL or attention")


def keep_busy():
    """Makes sure that what is queued next has not run yet. The stub runs nothing before a wait."""
    if not ON_STUB:
        torch.cuda._sleep(LONG_KERNEL)


def is_busy():
    return not torch.cuda.current_stream().query()


def flags(*values, device="cuda"):
    return torch.tensor(values, dtype=torch.bool, device=device)


def in_process(source, *launcher):
    """Runs a program whose exit matters."""
    return subprocess.run(
        [sys.executable, *launcher, "/dev/stdin"],
        input="from support.gpu import *\nimport torchblame\n" + textwrap.dedent(source),
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests")},
        capture_output=True,
        text=True,
        timeout=120,
    )
