"""The oracle must accept the true words of a report, and refuse each after one change."""

import pytest
import torch
from torch import nn

from fuzz.oracle import judge
from fuzz.text import ORIGIN
from fuzz.truth import Truth

SOURCE = f"innocent\nguilty{ORIGIN}\n"


@pytest.fixture
def truth():
    net, truth = nn.Linear(2, 2), Truth()
    nn.init.constant_(net.weight, 0.5)
    nn.init.constant_(net.bias, 3e7)
    net.weight.grad, net.bias.grad = torch.full((2, 2), torch.nan), torch.ones(2)
    truth.tell("model", [net], [])
    truth.tell("batch", torch.tensor([7, 3, 9]))
    truth.tell("bad samples", 3)
    truth.tell("holder", "kept", [torch.ones(512), torch.ones(512)])
    truth.tell("backward")
    truth.tell("update")
    truth.tell("value", torch.tensor([[1.0, 2.0], [-1.0, -4.0], [5.0, 6.0]]))
    truth.tell("value", torch.tensor([[1.0, 2.0], [-1.0, -4.0], [5.0, 6.0]]).log())
    return truth


def verdicts(truth, text, line=2):
    blame = {"label": text, "line": line, "phase": "forward"}
    empty = {name: [] for name in ("facts", "notes", "related", "help", "losses")}
    return [each[2] for each in judge({"message": "", "blame": blame, **empty}, truth, SOURCE)]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("2 of 6 values became NaN, all in row 1", "2 of", "3 of"),
        ("2 of 6 values became NaN, all in row 1", "row 1", "row 2"),
        ("input: float32[3, 2] cpu, all finite, -4 .. 6", "-4", "-3"),
        ("input: float32[3, 2] cpu, all finite, -4 .. 6", "[3, 2]", "[2, 3]"),
        ("the gradient of weight is NaN", "weight", "bias"),
        ("Born after backward call 1, with 1 optimizer step done.", "with 1", "with 0"),
        ("1 of 2 gradients is not usable", "1 of 2", "2 of 4"),
        (
            "The weights are finite, but as large as 3e+07.",
            "finite, but as large as 3e+07",
            "intact",
        ),
        ("From the data at dataset index 3.", "3", "7"),
        ("If rows are samples, that is dataset index 3.", "3", "9"),
        ("   4 KiB  kept holds 2 tensors", "4 KiB", "8 KiB"),
        ("24 bytes  parameters", "24", "48"),
        ("1 of 2 gradients is not usable", "usable", "usable for 3 steps"),
    ],
)
def test_a_changed_figure_or_claim_fails(truth, text, right, wrong):
    assert verdicts(truth, text) == [True]
    assert False in verdicts(truth, text.replace(right, wrong))


def test_an_origin_must_be_a_marked_line(truth):
    text = "the dtype float64 of x comes from here"
    assert (verdicts(truth, text, line=2), verdicts(truth, text, line=1)) == ([True], [False])
