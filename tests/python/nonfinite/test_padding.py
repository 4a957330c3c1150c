"""Results that hold Infs or garbage in healthy runs."""

import math

import pytest
import torch
import torch.nn.functional as F

from support import alarms_of, failure_of, mark_at, pass_scanned_steps
from torchblame import AnomalyError

each_scan = pytest.mark.parametrize("scan", ["every_op", "at_backward"])


@pytest.fixture
def attend():
    """Gives torch's op kernels for the CPU, which pad the sums as that for CUDA does."""

    def forward(query, key, value, *_, **__):
        scores = query @ key.mT
        sums = F.pad(scores.logsumexp(-1), (0, -query.shape[2] % 32), value=math.inf)
        return scores.softmax(-1) @ value, sums, torch.tensor(0), torch.tensor(0)

    def backward(gradient, *_, **__):
        return gradient * 0, gradient * 0, gradient * 1, torch.empty(0)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        yield lambda x: torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)


@each_scan
def test_the_padding_of_attention_never_takes_the_blame(attend, scan):
    def program():
        attended = attend(torch.rand(1, 1, 20, 8, requires_grad=True))[0]
        roots = (attended - attended.detach()).sqrt()  # <- blame
        roots.sum().backward()

    pass_scanned_steps()
    assert mark_at(failure_of(program, raises=AnomalyError, scan=scan)["blame"]) == "blame"


@each_scan
def test_rows_that_a_grouped_product_leaves_out_are_no_birth_for_certain(scan):
    def product(left, right, *_, **__):
        return torch.full((4, 8), math.nan).index_fill_(0, torch.arange(2), 1.0)

    def program(rows):
        ends = torch.tensor([2], dtype=torch.int32)
        result = torch._grouped_mm(torch.ones(4, 8), torch.ones(1, 8, 8), ends)  # <- blame
        (result[:rows] + torch.ones(8, requires_grad=True)).sum().backward()

    pass_scanned_steps()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_grouped_mm", product, "CPU", allow_override=True)
        assert alarms_of(program, 2, scan=scan) == []
        report = failure_of(program, 4, raises=AnomalyError, scan=scan)
    assert mark_at(report["blame"]) == "blame" and report["evidence"]["birth"]["way"] == "candidate"
