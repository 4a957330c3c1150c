"""Findings on a GPU, where nothing may be waited for."""

import io

import pytest
import torch
from torch import nn

import torchblame
from support import mark_at, pass_scanned_steps
from support.findings import adam, batch, diverge, findings_of, train
from support.gpu import needs_stub, stub


class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.head = nn.Linear(6, 6).cuda(), nn.Linear(6, 3).cuda()
        self.scale = nn.Parameter(torch.ones(6).bfloat16().cuda())
        self.hidden = {0: nn.Linear(6, 6).cuda()}  # <- unregistered-parameter
        self.x, self.labels = batch("cuda")

    def forward(self):
        x = self.hidden[0](self.scale.float() * self.x)
        scores = self.head(x + self.gate(x).round())  # <- flat-op
        size = scores.detach().square().mean()  # <- dead-loss-term
        return nn.functional.cross_entropy(scores, self.labels) + size


def test_the_lines_are_those_that_the_cpu_names():
    def program():
        model = Faulty()
        train(adam(model, lr=1e-4), model)

    found = {each["code"]: mark_at(each["blame"]) for each in findings_of(program)}
    codes = ("unregistered-parameter", "flat-op", "dead-loss-term")
    assert found == {code: code for code in codes} | {"lost-to-rounding": "step"}


@needs_stub
def test_they_add_no_wait_to_any_step_or_to_a_checkpoint():
    def waits(on_finding):
        with torchblame.detect_anomaly(on_finding=on_finding):
            model = Faulty()
            optimizer = adam(model, lr=1e-4)
            train(optimizer, model, 2)
            work = [lambda: train(optimizer, model, 1)] * 36
            work.append(lambda: torch.save(model.state_dict(), io.BytesIO()))
            counts = [stub.counts_of(each) for each in work]
        return [each["our_waits"] + each["torch_waits"] for each in counts]

    assert waits(lambda _: None) == waits("off")


@pytest.mark.parametrize("width", [6, 17])  # The wider weights are sampled in pieces.
@pytest.mark.parametrize("calm_steps", [0, 60])
def test_a_loss_that_explodes_is_told_as_on_the_cpu(calm_steps, width):
    def growth_on(device):
        (finding,) = findings_of(lambda: diverge(device=device, calm_steps=calm_steps, width=width))
        assert finding["code"] == "diverging"
        return finding["blame"]["line"], finding["evidence"]["growth"]

    (line, growth), (expected_line, expected) = growth_on("cuda"), growth_on("cpu")
    assert line == expected_line and growth["to"] > 3 * growth["from"]
    assert growth["from"] == pytest.approx(expected["from"], rel=0.05)
    assert all(growth[key] == expected[key] for key in ("since", "trigger", "total"))


@pytest.mark.parametrize(("calm_steps", "line"), [(0, "rate"), (60, "schedule")])
def test_a_loss_that_explodes_over_micro_batches(calm_steps, line):
    (finding,) = findings_of(lambda: diverge(calm_steps=calm_steps, parts=4))
    assert mark_at(finding["blame"]) == line


@needs_stub
def test_a_loss_that_explodes_adds_no_wait():
    def waits(on_finding):
        with torchblame.detect_anomaly(on_finding=on_finding):
            return [each["our_waits"] + each["torch_waits"] for each in diverge(stub.counts_of)]

    found = []
    assert waits(found.append) == waits("off") and len(found) == 1


@pytest.mark.parametrize(
    "leave",
    [
        lambda values: values.mean().item(),
        lambda values: values.cpu().numpy(),
        lambda values: values.tolist(),
        lambda values: torch.save(values, io.BytesIO()),
    ],
)
@pytest.mark.parametrize("is_reduced", [False, True])
def test_a_nan_that_leaves_the_card(leave, is_reduced):
    def program():
        values = inputs.log() * 2  # <- born
        leave(values)
        return is_reduced and values.nanmean().item()

    inputs = torch.tensor([-1.0, 1.0]).cuda()
    pass_scanned_steps()
    assert [mark_at(each["blame"]) for each in findings_of(program)] == ["born"] * (not is_reduced)


@pytest.mark.parametrize("is_tested", [False, True])
def test_a_comparison_with_a_number_is_no_test_for_nan(is_tested):
    def program():
        values = inputs.log()  # <- born
        values.mean().item()
        weight.norm().backward()  # Its derivative compares the norm with 0.
        return values.isnan() if is_tested else inputs == 0

    inputs = torch.tensor([-1.0, 1.0]).cuda()
    weight = torch.ones(2).cuda().requires_grad_()
    pass_scanned_steps()
    assert [mark_at(each["blame"]) for each in findings_of(program)] == ["born"] * (not is_tested)
