"""A run that blows up is told from one that fails suddenly by its weights."""

import torch
import torch.nn.functional as F
from torch import nn

from support import alarms_of, failure_of, text_of


def behind_a_norm(rate, warm_up=0):
    model = nn.Sequential(nn.Embedding(20, 16), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16))
    head = torch.randn(16, 20)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(40):
        optimizer.param_groups[0]["lr"] = rate if step >= warm_up else 1e-3
        ids = torch.randint(20, (32,))
        optimizer.zero_grad()
        F.cross_entropy(F.layer_norm(model(ids), (16,)) @ head, ids).backward()
        optimizer.step()


def regression(before_step, steps=12, rate=1e-2, clip=None):
    model = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 1)})
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    x = torch.randn(16, 4)
    for step in range(steps):
        scale = before_step(step, model) or 1
        optimizer.zero_grad()
        (model["b"](model["a"](x)) - scale * x[:, :1]).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def test_a_flat_loss_hides_no_growth():
    report = failure_of(behind_a_norm, 1000.0)
    assert "The run is diverging" in text_of(report) and "sudden" not in text_of(report)
    assert "lower the learning rate from 1000" in report["help"][0]
    assert alarms_of(behind_a_norm, 1e-2) == []


def test_a_rate_that_has_risen():
    report = failure_of(behind_a_norm, 1000.0, 8)
    assert "had risen from 0.001 to 1000" in report["help"][0]
    assert report["evidence"]["growth"]["since"] == 9


def test_a_spike_is_not_blamed_on_the_rate():
    def spike(step, _):
        return 1e6 if step == 8 else 1

    help_line = failure_of(regression, spike, 20)["help"][0]
    assert "the batch of backward call 9, or clip" in help_line and "rate" not in help_line
    assert alarms_of(regression, spike, 20, 1e-2, 1.0) == []


def test_the_layer_that_grew_first_is_named_and_the_rate_is_not_blamed():
    def inflate(step, model):
        with torch.no_grad():
            model["b"].weight.mul_(1e3 if step >= 3 else 1)
            model["a"].weight.mul_(1e3 if step >= 6 else 1)

    report = failure_of(regression, inflate, 20, 1e-30)
    assert "The first was parameter b.weight" in text_of(report)
    assert "learning rate" not in text_of(report)


def test_steady_weights_make_it_sudden():
    text = text_of(failure_of(regression, lambda step, _: float("nan") if step == 9 else 1))
    assert "sudden: it was" in text and "diverging" not in text and "intact" in text


def test_a_rising_loss_alone_is_no_divergence():
    def harder(step, _):
        return 100.0**step

    text = text_of(failure_of(regression, harder, 20, 1e-30))
    assert "rose from" in text and "diverging" not in text and "learning rate" not in text


def test_a_rejected_value_has_the_history_too():
    def program():
        x, model = torch.randn(32, 6), nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        for _ in range(30):
            mean, raw = model(x).unbind(1)
            torch.distributions.Normal(mean, F.softplus(raw), validate_args=True)
            optimizer.zero_grad()
            (model(x) - 20 * x[:, :2]).square().mean().backward()
            optimizer.step()

    report = failure_of(program, raises=ValueError)
    assert "The run is diverging" in text_of(report)
    assert len(report["losses"]) == report["evidence"]["error"]["moment"]["backward_calls"] > 0
