"""What happens to an alarm: raising, warning, handlers, skips, ignoring and loss scaling."""

import asyncio
import copy
import logging
import math
import threading

import pytest
import torch
from torch import nn

import torchblame
from support import alarms_of, failure_of, mark_at, report_of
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
                torch.optim.SGD(model.parameters()).step()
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


def test_the_same_bad_sample_stops_the_optimizer_in_every_epoch(model):
    optimizer = torch.optim.SGD(model.parameters())
    with torchblame.detect_anomaly(max_skips=5):
        label = torch.tensor([-1.0]).log()
        for _ in range(3):
            optimizer.zero_grad()
            (model(torch.ones(2)) - label).square().backward()
            with pytest.raises(AnomalyError, match="about to use it"):
                optimizer.step()
    assert model.weight.isfinite().all()


@pytest.mark.parametrize(("restores", "alarms"), [(False, 1), (True, 3)])
def test_damaged_state_is_news_again_only_after_it_was_restored(restores, alarms):
    def program():
        norm, rows = nn.BatchNorm1d(1), torch.tensor([[1.0], [-1.0]]).log()
        checkpoint = copy.deepcopy(norm.state_dict())
        for _ in range(3):
            norm(rows), torchblame.flush()
            if restores:
                norm.load_state_dict(checkpoint)

    assert len(alarms_of(program)) == alarms


def test_ignore_on_a_generator_does_not_silence_its_consumer(model):
    @torchblame.ignore()
    def produce():
        backward(model, bad=True)
        try:
            yield 1
        except KeyError:
            yield (yield 2)

    with torchblame.detect_anomaly():
        items = produce()
        assert next(items) == 1
        with pytest.raises(AnomalyError):
            backward(model, bad=True)
        assert (items.throw(KeyError()), items.send(3), list(items)) == (2, 3, [])


@pytest.mark.parametrize("as_decorator", [False, True])
def test_tasks_on_one_thread_keep_their_own_steps(as_decorator):
    async def fail():
        await asyncio.sleep(0)
        raise ValueError

    async def task(index):
        if as_decorator:
            await torchblame.step(index=index)(fail)()
        with torchblame.step(index=index):
            await fail()

    async def both():
        return await asyncio.gather(task(1), task(2), return_exceptions=True)

    assert [report_of(error)["blame"]["step"] for error in asyncio.run(both())] == [1, 2]
    assert failure_of(lambda: 1 / 0)["blame"]["step"] is None


def test_a_scope_can_be_copied_with_its_options(model):
    with copy.deepcopy(torchblame.detect_anomaly(on_anomaly="warn")), pytest.warns(AnomalyWarning):
        backward(model, bad=True)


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


def test_a_scope_around_each_backward_knows_of_the_updates_outside_it():
    weight, scaler = nn.Parameter(torch.zeros(1)), torch.amp.GradScaler("cpu")
    optimizer, reports = torch.optim.SGD([weight]), []
    for _ in range(10):
        optimizer.zero_grad()
        reports += alarms_of(lambda: scaler.scale(weight.sqrt()).backward())
        scaler.step(optimizer), scaler.update()
    assert len(reports) == 1 and "10 bad steps in a row" in str(reports[0])


def test_only_what_was_scaled_may_overflow():
    weight, scaler = nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu", 2.0**20)

    def two_stages():
        first = weight.half().float()
        boundary = first.detach().requires_grad_()
        scaler.scale(boundary.sum()).backward()
        first.backward(boundary.grad)

    assert alarms_of(two_stages) == [] and weight.grad.isinf().all()
    assert len(alarms_of(lambda: torch.autograd.grad((weight - 1).sqrt().sum(), weight))) == 1


def test_a_scaled_loss_that_the_loop_drops_is_no_harm(model):
    def program():
        scaler = torch.amp.GradScaler("cpu")
        for factor in (math.nan, 1.0):
            loss = scaler.scale(model(torch.ones(2)) * factor)
            if loss.isfinite():
                (loss / 2).backward()

    assert alarms_of(program) == []


def test_each_of_two_scalers_may_overflow():
    def program():
        weights = [nn.Parameter(torch.ones(1)) for _ in range(2)]
        scalers = [torch.amp.GradScaler("cpu", 2.0**20) for _ in weights]
        losses = [s.scale(w.half().float()) for s, w in zip(scalers, weights, strict=True)]
        for loss, scaler, weight in zip(losses, scalers, weights, strict=True):
            loss.backward(), scaler.step(torch.optim.SGD([weight])), scaler.update()
            assert scaler.get_scale() == 2.0**19

    assert alarms_of(program) == []


def test_a_healthy_grad_call_does_not_start_the_count_of_skips_anew(model):
    def program(calls):
        for calls[0] in range(1, 20):
            x = torch.ones(2, requires_grad=True)
            torch.autograd.grad(model(x), x)
            backward(model, bad=True)

    calls = [0]
    failure_of(program, calls, raises=AnomalyError, max_skips=2)
    assert calls == [3]


@pytest.mark.parametrize("max_skips", [0, "auto"])
@pytest.mark.parametrize("by_name", [False, True])
def test_a_gradient_that_a_closure_spoils_is_raised_before_the_step(model, max_skips, by_name):
    def closure():
        backward(model, bad=False)
        model.bias.grad.div_(0)  # <- spoil

    step = torch.optim.Adam(model.parameters()).step
    report = failure_of(
        lambda: step(closure=closure) if by_name else step(closure), max_skips=max_skips
    )
    assert (mark_at(report["blame"]), report["blame"]["phase"]) == ("spoil", "forward")
    assert model.bias.isfinite().all()


@pytest.mark.parametrize("is_defined_late", [False, True])
@pytest.mark.parametrize("calls_super", [False, True])
def test_a_subclass_of_the_scaler_may_overflow(is_defined_late, calls_super):
    def define():
        class Own(torch.amp.GradScaler):
            def scale(self, outputs):
                if calls_super:
                    return super().scale(outputs)
                self._lazy_init_scale_growth_tracker(outputs.device)
                return outputs * self._scale

        return Own

    def program():
        weight = nn.Parameter(torch.ones(1))
        (early or define())("cpu", 2.0**20).scale(weight.half().float()).backward()
        assert weight.grad.isinf()

    early = None if is_defined_late else define()
    assert alarms_of(program) == []
    assert "__init_subclass__" not in vars(torch.amp.GradScaler)
