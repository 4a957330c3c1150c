"""How a finding reaches the program, how it is silenced, and what looking for one leaves alone."""

import io
import json
import logging
import pickle
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchblame
from support import failure_of, python, run_watched, text_of, write_script
from support.findings import adam, batch, findings_of, fit, mlp, train
from torchblame._extension import C
from torchblame._util.options import FINDING_CODES

SCRIPT = """
    import torch
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(30):
        x = torch.randn(8, 3)
        loss = (model(x) - x[:, 0]).square().mean(){}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print("done")
"""


def squashed():
    model = mlp()
    train(adam(model), lambda: fit(lambda x: model(x).softmax(1)), 70)
    return model


def test_by_default_it_is_logged_once_and_the_run_goes_on(caplog):
    with torchblame.detect_anomaly():
        squashed(), squashed()
    (record,) = caplog.records
    assert (record.name, record.levelno) == ("torchblame", logging.WARNING)
    assert "[squashed-twice]" in record.getMessage()


def test_it_can_be_raised():
    report = failure_of(squashed, raises=torchblame.AnomalyError, on_finding="raise")
    assert (report["kind"], report["code"]) == ("finding", "squashed-twice")
    assert text_of(json.loads(json.dumps(report))) == text_of(report)


def test_one_that_is_raised_at_a_step_comes_before_the_update():
    model = mlp()
    optimizer, before = adam(model), []
    with pytest.raises(torchblame.AnomalyError), torchblame.detect_anomaly(on_finding="raise"):
        for _ in range(9):
            fit(model).backward()
            before.append(model[0].weight.clone())
            optimizer.step()
    assert len(before) == 5 and torch.equal(before[-1], model[0].weight)


@pytest.mark.parametrize(
    "options",
    [
        {"on_finding": "off"},
        {"check_nan": False},
        {"ignore": ["broadcast", "squashed-twice"]},
        {"ignore": "squashed-twice"},
    ],
)
def test_it_can_be_switched_off(options, caplog):
    with torchblame.detect_anomaly(**options):
        squashed()
    assert caplog.records == []


def test_the_handler_of_alarms_gets_no_finding():
    alarms = []
    assert len(findings_of(squashed, on_anomaly=alarms.append)) == 1 and alarms == []


@pytest.mark.parametrize(
    ("comment", "is_silenced"),
    [
        ("", False),
        ("  # torchblame: ignore", True),
        ("  # noqa: E501  #torchblame:ignore[flat-op, broadcast] since all pairs count", True),
        ("  # torchblame: ignore[flat-op]", False),
    ],
)
def test_a_comment_silences_its_line(comment, is_silenced, tmp_path):
    script = write_script(tmp_path, SCRIPT.format(comment))
    done, report = run_watched(script, launcher=["--on-finding", "raise"])
    assert (done.returncode, done.stdout) == ((0, "done\n") if is_silenced else (1, ""))
    assert is_silenced or (report["code"], report["blame"]["line"]) == ("broadcast", 6)


def test_a_comment_with_an_unknown_code_is_answered_with_the_known_ones(tmp_path):
    done, report = run_watched(write_script(tmp_path, SCRIPT.format("  # torchblame: ignore[bc]")))
    assert (done.returncode, done.stdout, report) == (0, "done\n", None)
    assert "'bc' is not the code" in done.stderr and ", ".join(FINDING_CODES) in done.stderr


def test_the_command_line_ignores_codes(tmp_path):
    flags = ["--on-finding", "raise", "--ignore", "flat-op,broadcast", "--ignore", "zero-rate"]
    done, _ = run_watched(write_script(tmp_path, SCRIPT.format("")), launcher=flags)
    assert (done.returncode, done.stderr) == (0, "")


def test_an_unknown_code_is_refused_with_the_known_ones():
    assert list(FINDING_CODES) == C.finding_codes()
    with pytest.raises(ValueError, match=r"'dead_loss' is not .* dead-loss-term, revived-loss"):
        torchblame.detect_anomaly(ignore=["dead_loss"])
    with pytest.raises(ValueError, match="on_finding must be"):
        torchblame.detect_anomaly(on_finding="warn")
    done = python("-m", "torchblame", "--ignore", "dead_loss", "train.py")
    assert done.returncode == 2 and ", ".join(FINDING_CODES) in done.stderr


def test_the_weights_are_those_of_an_unwatched_run():
    unwatched = squashed()
    torch.manual_seed(0)
    with torchblame.detect_anomaly(on_finding=lambda _: None):
        watched = squashed()
    assert all(map(torch.equal, watched.parameters(), unwatched.parameters()))


def test_a_healthy_run_is_hardly_surveyed_after_its_first_steps():
    model, surveyed = mlp(), []
    with torchblame.detect_anomaly():
        train(adam(model), lambda: (fit(model), surveyed.append(C.is_surveying()))[0], 1000)
    assert surveyed[0] and not any(surveyed[4:16]) and sum(surveyed[100:]) <= 9


def test_a_run_that_makes_an_optimizer_in_each_step_is_not_surveyed_for_good():
    model, surveyed = mlp(), []
    with torchblame.detect_anomaly():
        for _ in range(600):
            train(adam(model), lambda: (fit(model), surveyed.append(C.is_surveying()))[0], 1)
    # How long a survey lasts depends on when an optimizer gets the address of an earlier one.
    allowance, longest_survey = 256 + 600 // 100, 128
    assert sum(surveyed) <= allowance + longest_survey


def test_inference_is_not_surveyed():
    with torchblame.detect_anomaly(), torch.no_grad():
        fit(mlp())
        assert not C.is_surveying()


def test_a_survey_keeps_nothing_alive():
    with torchblame.detect_anomaly():
        model = mlp()
        optimizer = adam(model)
        hidden = model[0](batch()[0])
        hidden.sum().backward()
        optimizer.step()
        assert C.is_surveying()
        torch.utils.swap_tensors(model[2].bias, nn.Parameter(torch.zeros(3)))
        tensors = (hidden, model[0].weight, model[0].weight.grad)
        watched = [weakref.ref(each) for each in (model, *(t.untyped_storage() for t in tensors))]
        del model, optimizer, hidden, tensors
        assert [each() for each in watched] == [None] * 4


def test_a_scope_around_each_step_finds_it_once():
    model, found = mlp(), []
    optimizer = adam(model)
    for _ in range(12):
        with torchblame.detect_anomaly(on_finding=found.append):
            fit(model).backward()
            optimizer.step()
    assert [each.to_dict()["code"] for each in found] == ["never-cleared"]


def test_gradients_that_are_zeroed_outside_the_scope_count_as_cleared():
    model, found = mlp(), []
    optimizer = adam(model)
    for _ in range(12):
        optimizer.zero_grad(set_to_none=False)
        with torchblame.detect_anomaly(on_finding=found.append):
            fit(model).backward()
            optimizer.step()
    assert found == []


def test_threads_that_share_weights_do_not_accuse_each_other():
    model = mlp()
    optimizer = adam(model)

    def program():
        for _ in range(20):
            helper = threading.Thread(target=lambda: (fit(model).backward(), model.zero_grad()))
            fit(model).backward()
            helper.start(), helper.join()
            optimizer.step()

    assert findings_of(program) == []


def test_torchs_methods_stay_the_objects_that_they_were():
    seen = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    spy = torch.ones(2).as_subclass(Spy)
    with torchblame.detect_anomaly():
        assert spy.tolist() == spy.numpy().tolist() == [1, 1]
        with pytest.raises(RuntimeError, match="requires grad") as caught:
            torch.ones(2, requires_grad=True).numpy()
    assert seen == [vars(torch._C.TensorBase)[name] for name in ("tolist", "numpy")]
    assert len(caught.traceback) == 1


def test_saving_gives_the_same_bytes_and_the_same_errors():
    def saved(value):
        torch.save(value, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    with torchblame.detect_anomaly():
        assert torch.equal(saved({"x": torch.arange(3.0)})["x"], torch.arange(3.0))
        with pytest.raises((pickle.PicklingError, AttributeError)):
            saved(lambda: None)


def test_compiled_code_that_builds_modules_and_reads_values_has_one_graph():
    @torch.compile(backend="eager", fullgraph=True)
    def step(x):
        x = nn.Sequential(nn.ReLU(), nn.Tanh())(x)
        return F.relu(torch.from_numpy(x.numpy() * 2))

    with torchblame.detect_anomaly():
        assert torch.allclose(step(torch.ones(2)), 2 * torch.ones(2).tanh())
