"""A rejected operand on a GPU has the origin that it has on the CPU."""

import torch
from torch import nn

from support import failure_of, marks_of, text_of
from support.gpu import in_process


def test_an_attribute_that_was_left_on_the_cpu():
    class Shift(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = torch.ones(3)  # <- made

        def forward(self, x):
            return x + self.offset

    def program():
        x = torch.ones(3).to("cuda")  # <- moved
        Shift().to("cuda")(x * 2)

    report = failure_of(program, raises=RuntimeError)
    assert marks_of(report, "operand_origin") == ["made", "moved"], text_of(report)
    assert "offset is a plain attribute" in report["help"][0]


def test_an_index_that_has_killed_the_context():
    done = in_process("""
        with torchblame.detect_anomaly():
            ids = torch.tensor([0, 3]) + 1
            torch.nn.functional.embedding(ids.to("cuda"), torch.ones(4, 2).to("cuda"))
            torch.cuda.synchronize()
    """)
    assert "the values of the indices come from add here" in done.stderr
