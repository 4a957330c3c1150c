"""Lines that have changed a weight without any op: freezing it, and giving it empty memory."""

import pytest
import torch
from torch import nn

from support import failure_of, marks_of, run_watched, text_of, write_script


def by_attribute(model):
    model[0].requires_grad_(False)  # <- earlier
    for weight in model[1].parameters():
        weight.requires_grad = False  # <- freeze


def by_method(model):
    model.requires_grad_(False)  # <- freeze


def before_a_cast(model):
    model.requires_grad_(False)  # <- freeze
    model.double().float()


def before_another_model(model):
    model.requires_grad_(False)  # <- freeze
    model.teacher = nn.Linear(2, 2).requires_grad_(False)
    model.forward = model[0].forward


@pytest.mark.parametrize("freeze", [by_attribute, by_method, before_a_cast, before_another_model])
def test_a_loss_without_a_graph_leads_to_the_line_that_froze_its_weights(freeze):
    def train():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        freeze(model)
        model(torch.ones(2)).sum().backward()

    report = failure_of(train)
    assert report["related"][0]["relation"] == "freeze"
    assert marks_of(report, "freeze") == ["freeze", "earlier"][: 1 + (freeze is by_attribute)]


def test_a_freeze_that_was_undone_gets_no_line():
    def train():
        model = nn.Linear(2, 1).requires_grad_(False).requires_grad_(True)
        (model.weight.data @ torch.ones(2)).sum().backward()

    assert marks_of(failure_of(train), "freeze") == []


def test_a_freeze_that_was_not_seen_gets_no_line():
    model = nn.Linear(2, 1).requires_grad_(False)
    assert marks_of(failure_of(lambda: model(torch.ones(2)).backward()), "freeze") == []


# This needs a process that has run no collective and no optimizer.
FROM_EMPTY = """
    import ctypes
    import torch
    from torch import nn

    model = nn.Sequential(*(nn.Linear(4, 4, device="meta") for _ in range(3)))
    model.to_empty(device="cpu")  # <- empty
    for weight in model.parameters():
        ctypes.memset(weight.data_ptr(), {byte}, weight.nbytes)
    {initialise}
    (model(torch.ones(4)).sum() * 0).log().backward()
"""


@pytest.mark.parametrize("byte", [0x6A, 0xFF], ids=["huge", "nan"])
def test_memory_that_no_op_has_written_is_called_that(byte, tmp_path):
    source = FROM_EMPTY.format(byte=byte, initialise="model[0].reset_parameters()")
    _, report = run_watched(write_script(tmp_path, source))
    assert marks_of(report, "unwritten") == ["empty"]
    assert "reset_parameters()" in report["help"][0] and "scale the" not in text_of(report)


def test_ordinary_values_from_outside_torch_are_not(tmp_path):
    _, report = run_watched(write_script(tmp_path, FROM_EMPTY.format(byte=0, initialise="")))
    assert "the log of zero" in report["message"] and marks_of(report, "unwritten") == []


def test_memory_that_an_op_has_filled_is_not(tmp_path):
    source = FROM_EMPTY.format(
        byte=0, initialise="[w.data.fill_(1e20) for w in model.parameters()]"
    )
    _, report = run_watched(write_script(tmp_path, source))
    assert "overflow" in report["message"] and marks_of(report, "unwritten") == []
