"""An error of torchblame's never reaches the program, and is counted."""

import signal

import pytest
import torch
from torch import nn

import torchblame
from support import failure_of, mark_at, python, write_script
from support.findings import adam, findings_of, fit, mlp, train
from torchblame._extension import C
from torchblame._introspect import dataflow, optimizers, registrations
from torchblame._runtime import annotate


def broken(*_):
    raise ZeroDivisionError


def trains():
    torch.manual_seed(0)
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = adam(model)
    optimizer.load_state_dict(optimizer.state_dict())
    for rows in torch.utils.data.DataLoader(torch.ones(4, 6), 2):
        scaler.scale(model(rows).sum()).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    return model[0].weight.tolist()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (registrations, "note_registration"),
        (optimizers, "remember"),
        (optimizers, "note_made"),
        (C, "note_batch"),
        (C, "note_loaded_state"),
        (C, "note_scaled_losses"),
    ],
)
def test_an_error_in_a_hook(owner, name, monkeypatch, own_errors):
    expected = trains()
    monkeypatch.setattr(owner, name, broken)
    with torchblame.detect_anomaly():
        assert trains() == expected
    assert "ZeroDivisionError" in own_errors()[0]


def test_an_error_in_an_answer_to_a_detector(monkeypatch, own_errors):
    def program():
        model = mlp()
        train(adam(model), lambda: fit(model) + torch.tensor(2 * fit(model).item()))

    monkeypatch.setattr(dataflow, "may_reach", broken)
    assert findings_of(program) == []
    assert own_errors()[0].startswith("may_reach: ZeroDivisionError")


def test_an_error_in_the_report_of_an_exception(monkeypatch, own_errors):
    monkeypatch.setattr(annotate, "report_of_error", broken)
    with pytest.raises(IndexError), torchblame.detect_anomaly():
        torch.ones(2)[2]
    assert "ZeroDivisionError" in own_errors()[0]


def test_an_error_around_backward_is_announced_once_and_is_seen_from_a_child(tmp_path, own_errors):
    script = write_script(tmp_path, """
        import torch
        from torchblame._runtime import answers
        answers.rank = lambda: "no number"
        weight = torch.zeros((), requires_grad=True)
        for _ in range(2):
            weight.sqrt().backward()
        print(weight.grad)
    """)  # fmt: skip
    done = python("-m", "torchblame", "--max-skips", "0", script)
    assert (done.returncode, done.stdout) == (0, "tensor(inf)\n")
    assert done.stderr.count("could not observe backward") == 1
    assert sum(line.startswith("backward: ") for line in own_errors()) == 2


@pytest.mark.parametrize("at", ["backward", "step"])
def test_the_error_of_the_programs_handler_does_reach_it(at):
    weight = nn.Parameter(torch.zeros(()))
    max_skips = "auto" if at == "step" else 0
    with (
        pytest.raises(ZeroDivisionError),
        torchblame.detect_anomaly(on_anomaly=broken, max_skips=max_skips),
    ):
        weight.sqrt().backward()
        torch.optim.SGD([weight]).step()
    assert weight == 0


def test_what_a_signal_handler_raises_inside_a_hook_reaches_the_program(monkeypatch):
    monkeypatch.setattr(
        registrations, "note_registration", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    earlier = signal.signal(signal.SIGUSR1, broken)
    try:
        with pytest.raises(ZeroDivisionError), torchblame.detect_anomaly():
            nn.Linear(2, 2)
    finally:
        signal.signal(signal.SIGUSR1, earlier)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner, **attributes):
        self.__setstate__({"inner": inner, "defaults": {}, **attributes})

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    "groups",
    [
        lambda weight: {},
        lambda weight: {"param_groups": None},
        lambda weight: {"param_groups": [{"lr": 0.1}]},
        lambda weight: {"param_groups": [{"params": iter([weight])}]},
    ],
    ids=["no groups", "none", "no weights", "an iterator"],
)
def test_an_optimizer_may_have_any_groups(groups):
    def program():
        for _ in range(2):
            weight.grad = None
            weight.sqrt().backward()
            wrapper.step()
        nn.Linear(1, 1).weight = None
        weight.data.sub_(9).log_()  # <- blame

    weight = nn.Parameter(torch.ones(()))
    attributes = groups(weight)
    wrapper = Wrapper(torch.optim.SGD([weight], 0.5), **attributes)
    assert mark_at(failure_of(program, raises=torchblame.AnomalyError)["blame"]) == "blame"
    for group in attributes.get("param_groups") or ():
        assert len(list(group.get("params", [weight]))) == 1


def test_a_finalizer_may_train_while_a_detector_asks_python(monkeypatch):
    def asks(*_):
        with torchblame.detect_anomaly():
            other = mlp()
            train(adam(other), lambda: fit(other), 300)
        return True

    def program():
        model = mlp()
        train(adam(model), lambda: fit(model) + torch.tensor(2 * fit(model).item()))

    monkeypatch.setattr(dataflow, "may_reach", asks)
    assert [each["code"] for each in findings_of(program)] == ["dead-loss-term"]


def test_weights_on_the_meta_device_cause_none():
    model = nn.Linear(2, 2, device="meta")
    with torchblame.detect_anomaly():
        train(adam(model), lambda: model(torch.ones(2, device="meta")).sum(), steps=2)
    assert model.weight.is_meta
