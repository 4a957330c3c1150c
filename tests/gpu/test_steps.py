"""When a GPU is waited for, and when its alarms come."""

import logging
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import torchblame
from support import failure_of, mark_at, pass_scanned_steps, related_marks, report_of, text_of
from support.gpu import is_busy, keep_busy
from torchblame import AnomalyError

OPTIMIZERS = {
    "foreach": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "own": lambda weights: type(
        "Own", (torch.optim.SGD,), {"step": lambda self: torch.optim.SGD.step(self)}
    )(weights),
}


class Training:
    def __init__(self, optimizer="foreach"):
        self.model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).cuda()
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.good, self.bad = torch.ones(3, 2).cuda(), -torch.ones(3, 2).cuda()
        with torchblame.detect_anomaly():
            for _ in range(3):
                # A kernel's first launch may wait, and the second call launches those that add.
                self.loss_of(self.good).backward(), self.loss_of(self.good).backward()
                self.optimizer.step(), self.optimizer.zero_grad()

    def loss_of(self, batch):
        features = batch.log()  # <- blame
        return self.model(features + 1).square().mean()

    def state(self):
        moments = (each for state in self.optimizer.state.values() for each in state.values())
        return [each.tolist() for each in (*self.model.parameters(), *moments)]


@pytest.mark.parametrize("max_skips", [0, "auto"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_micro_batches_do_not_wait_and_a_bad_one_stops_the_step(optimizer, max_skips):
    def program():
        keep_busy()
        for batch in (run.good, run.bad, run.good):
            run.loss_of(batch).backward()  # <- backward
        assert is_busy()
        run.optimizer.step()

    run = Training(optimizer)
    before = run.state()
    report = failure_of(program, raises=AnomalyError, max_skips=max_skips)
    assert "the log of a negative number" in report["message"] or optimizer == "own"
    assert mark_at(report["blame"]) == "blame" and "backward" in related_marks(report)
    # An optimizer of the program's own may guard itself, so under "auto" it gets to try.
    assert run.state() == before or (optimizer, max_skips) == ("own", "auto")


def test_a_micro_batch_that_is_gone_gives_candidates():
    def program():
        keep_busy()
        for sign in (-1, 1):
            run.loss_of(
                torch.full((300, 2), float(sign)).add(0).pin_memory().to("cuda", non_blocking=True)
            ).backward()
        run.optimizer.step()

    run = Training()
    report = failure_of(program, raises=AnomalyError)
    assert mark_at(report["blame"]) == "blame" and report["evidence"]["birth"]["way"] == "candidate"


def test_a_loop_that_tests_its_loss_and_drops_the_step_goes_on(caplog):
    run = Training()
    with torchblame.detect_anomaly(max_skips="auto"), caplog.at_level(logging.WARNING):
        for batch in (run.good, run.bad, run.good, run.good, run.good, run.bad, run.good):
            loss = run.loss_of(batch)
            loss.backward()
            if torch.isfinite(loss):
                run.optimizer.step()
            run.optimizer.zero_grad()
    assert caplog.text.count("The run goes on") == 1


def test_a_loss_that_is_read_before_backward_is_traced_there():
    def program():
        loss = run.loss_of(run.good.neg())
        assert math.isnan(loss.item())
        loss.backward(), run.optimizer.step()

    run = Training()
    assert mark_at(failure_of(program, raises=AnomalyError)["blame"]) == "blame"


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
def test_a_gradient_that_is_spoiled_after_backward_does_not_reach_the_weights(scan):
    def program():
        run.loss_of(run.good).backward()
        weight = run.model[0].weight
        weight.grad = weight.grad.abs().neg().sqrt()  # <- blame
        run.optimizer.step()

    run = Training()
    before = run.state()
    assert mark_at(failure_of(program, raises=AnomalyError, scan=scan)["blame"]) == "blame"
    assert run.state() == before


def test_a_verdict_that_no_step_has_waited_for_comes_at_the_end():
    run = Training()
    with pytest.raises(AnomalyError) as caught, torchblame.detect_anomaly():
        run.loss_of(run.bad).backward()
    assert mark_at(report_of(caught.value)["blame"]) == "blame"


def test_a_scaler_overflows_in_peace():
    run, scaler = Training(), torch.amp.GradScaler(init_scale=2.0**22)
    with torchblame.detect_anomaly():
        for _ in range(14):
            with torch.autocast("cuda", torch.float16):
                loss = run.loss_of(run.good * 9)
            scaler.scale(loss).backward(), scaler.step(run.optimizer), scaler.update()
            run.optimizer.zero_grad()
    assert scaler.get_scale() < 2**22


def test_tensors_can_be_swapped_at_any_time():
    pass_scanned_steps()
    torch.__future__.set_swap_module_params_on_conversion(True)
    with torchblame.detect_anomaly():
        model = nn.Linear(2, 2, device="cuda")
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(2, device="cuda")).sum().backward()
        model.to(torch.bfloat16), optimizer.step()
        model.load_state_dict({name: each.clone() for name, each in model.state_dict().items()})
    assert model.weight.dtype == torch.bfloat16


def test_with_peers_no_rank_stops_early_because_its_gpu_is_ahead():
    def program():
        for batch in (run.bad, run.good):
            run.loss_of(batch).backward(), torch.cuda.synchronize()
            passes.append(batch)
        run.optimizer.step()

    run, passes = Training(), []
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    with torchblame.detect_anomaly():
        dist.all_reduce(torch.ones(1, device="cuda"))
    assert mark_at(failure_of(program, raises=AnomalyError)["blame"]) == "blame"
    assert len(passes) == 2


def test_an_update_that_no_hook_announces_waits_for_the_verdict():
    def program():
        run.loss_of(run.bad).backward()
        with torch.no_grad():
            for weight in run.model.parameters():
                weight -= weight.grad

    run = Training()
    before = run.state()
    assert mark_at(failure_of(program, raises=AnomalyError)["blame"]) == "blame"
    assert run.state() == before


def test_an_optimizer_that_has_never_stepped_is_not_waited_for():
    pass_scanned_steps()
    weight = torch.zeros(2, device="cuda", requires_grad=True)
    with torchblame.detect_anomaly():
        unused = torch.optim.SGD([weight])
        with pytest.raises(AnomalyError):
            weight.sqrt().sum().backward()
    assert unused.state == {}


def test_with_peers_a_scaler_that_never_recovers_is_reported():
    def program():
        dist.all_reduce(torch.ones(1, device="cuda"))
        for _ in range(16):
            roots = (run.model(run.good) * 0).sqrt()  # <- blame
            scaler.scale(roots.sum()).backward(), scaler.step(run.optimizer), scaler.update()
            run.optimizer.zero_grad()

    run, scaler = Training(), torch.amp.GradScaler()
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    report = failure_of(program, raises=AnomalyError)
    assert mark_at(report["blame"]) == "blame" and "cannot recover" in report["notes"][-1]


def test_an_empty_batch_whose_graph_is_gone_does_not_stop_the_run(caplog):
    run, labels = Training(), torch.zeros(0, dtype=torch.long).cuda()
    with torchblame.detect_anomaly(max_skips="auto"), caplog.at_level(logging.WARNING):
        nn.functional.cross_entropy(run.model(run.good[:0]), labels).backward()
        run.optimizer.step()
    assert "a mean over no values" in caplog.text
    assert all(weight.isfinite().all() for weight in run.model.parameters())


@pytest.mark.parametrize("clearing", ["none", "to none", "to zero"])
def test_a_late_alarm_speaks_only_of_gradients_that_are_still_bad(clearing):
    def program():
        run.loss_of(run.bad).backward()
        if clearing != "none":
            run.optimizer.zero_grad(set_to_none=clearing == "to none")

    run = Training()
    report = failure_of(program, raises=AnomalyError, max_skips=0)
    assert ("not usable" in text_of(report)) == (clearing == "none")
