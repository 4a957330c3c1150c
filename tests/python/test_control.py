"""What happens to an alarm: raising, warning, handlers, skips, ignoring and loss scaling."""

import logging
import math
import threading

import pytest
import torch
from torch import nn

import torchblame
from support import failure_of, mark_at
from torchblame import AnomalyError, AnomalyWarning


@pytest.fixture
def model():
    return nn.Linear(2, 1)


def backward(model, bad):
    model.zero_grad()
    root = (model(torch.ones(2)).square() * (not bad)).sqrt()  # <- blame
    root.sum().backward()


def test_raises_once_before_the_weights_change_and_goes_on_watching(model):
    before = model.weight.clone()
    with torchblame.detect_anomaly():
        for _ in range(2):
            with pytest.raises(AnomalyError, match=r"(?s)weights are intact.*max_skips"):
                backward(model, bad=True)
            backward(model, bad=False)
    assert torch.equal(model.weight, before)


def test_warns_once_for_each_line(model):
    with pytest.warns(AnomalyWarning) as caught, torchblame.detect_anomaly(on_anomaly="warn"):
        for _ in range(3):
            backward(model, bad=True)
        torchblame.check_finite(torch.zeros(1).log())  # <- other
    assert [mark_at({"file": w.filename, "line": w.lineno}) for w in caught] == ["blame", "other"]


def test_a_handler_gets_one_report_for_each_bad_step_and_runs_unwatched(model):
    reports = []

    def handler(report):
        reports.append(report)
        backward(nn.Linear(2, 1), bad=True)

    with torchblame.detect_anomaly(on_anomaly=handler):
        backward(model, bad=True)
        (model(torch.ones(2)) * math.nan).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        with pytest.raises(RuntimeError, match="does not require grad"):
            torch.ones(1).backward()
    assert [report.to_dict()["message"][:12] for report in reports] == [
        "the gradient",
        "the loss is ",
    ]


def test_a_handler_may_raise(model):
    with torchblame.detect_anomaly(on_anomaly=lambda report: 1 / 0):
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                backward(model, bad=True)


def test_max_skips_counts_bad_steps_in_a_row(model, caplog):
    with torchblame.detect_anomaly(max_skips=2):
        for bad in (True, True, False, True, True):
            backward(model, bad)
        with pytest.raises(AnomalyError, match="bad step 3 in a row"):
            backward(model, bad=True)
    assert [(record.name, record.levelno) for record in caplog.records] == [
        ("torchblame", logging.WARNING)
    ]


def test_max_skips_still_stops_an_optimizer(model):
    def program():
        backward(model, bad=True)
        torch.optim.SGD(model.parameters()).step()

    assert mark_at(failure_of(program, raises=AnomalyError, max_skips=5)["blame"]) == "blame"
    assert model.weight.isfinite().all()


def test_ignore_holds_for_its_own_thread_only(model):
    def other_thread(outcome):
        outcome.append(failure_of(backward, nn.Linear(2, 1), True)["kind"])

    outcome = []
    with torchblame.detect_anomaly(), torchblame.ignore():
        backward(model, bad=True)
        torch.optim.SGD(model.parameters()).step()
        thread = threading.Thread(target=other_thread, args=(outcome,))
        thread.start()
        thread.join()
    assert outcome == ["non_finite"]


def test_queued_harm_never_replaces_an_exception(model, caplog):
    with pytest.raises(OSError), torchblame.detect_anomaly(), torch.no_grad():
        model.weight.zero_().log_()
        raise OSError
    assert "the parameter weight is -inf" in caplog.text


def train_scaled(model, loss_of, steps, **options):
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.01, **options),
        torch.amp.GradScaler("cpu", 2.0**30),
    )
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.float16):
            loss = loss_of(model(torch.ones(2)).float()).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale()


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_loss_scaling_settles_in_silence(model, caplog, options):
    with torchblame.detect_anomaly():
        assert train_scaled(model, torch.square, 25, **options) < 2.0**20
    assert caplog.records == []


def test_loss_scaling_hides_neither_a_bad_loss_nor_a_hopeless_gradient(model):
    assert "the loss is" in failure_of(train_scaled, model, lambda y: y / 0, 1)["message"]
    report = failure_of(train_scaled, model, lambda y: (y * 0).sqrt(), 12)
    assert "cannot recover" in " ".join(report["notes"])
