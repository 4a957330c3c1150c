import pytest
import torch
from torch._dynamo.utils import counters

from support import pass_scanned_steps


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture(params=["every_op", "at_backward"])
def scan(request):
    pass_scanned_steps()
    return request.param
