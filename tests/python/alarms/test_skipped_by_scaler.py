"""Under ``max_skips="auto"``, a step that a GradScaler skips counts as one the program skipped."""

import pytest
import torch

import torchblame
from support.loops import STEPS, Loop, raised_by


def scales(loop, steps=STEPS):
    scaler = torch.amp.GradScaler("cpu", backoff_factor=0.999)
    for loss in loop.losses(steps):
        loop.optimizer.zero_grad(), scaler.scale(loss).backward()
        scaler.step(loop.optimizer), scaler.update()


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
@pytest.mark.parametrize("bad", [(2,), (2, 3), (STEPS - 1,)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_a_scaler_skips_is_logged_with_its_report(scan, bad, fused, caplog):
    options = {"fault": "both", "bad": bad}
    options["optimizer"] = lambda weights, lr: torch.optim.SGD(weights, lr, fused=fused)
    unwatched = Loop(**options)
    scales(unwatched)
    with torchblame.detect_anomaly(max_skips="auto", scan=scan):
        watched = Loop(**options)
        scales(watched)
    assert torch.equal(watched.model.weight, unwatched.model.weight)
    (record,) = caplog.records
    assert "GradScaler has skipped the step" in record.message and "# <- blame" in record.message


def test_a_scaler_does_not_excuse_a_bad_loss_whose_step_it_takes():
    assert raised_by(scales, {"fault": "loss"})[0].reached == 2


def test_a_scaler_does_not_excuse_a_run_that_never_recovers():
    loop, _ = raised_by(lambda loop: scales(loop, 99), {"fault": "both", "bad": range(2, 99)})
    assert loop.reached < 54


def test_a_scaler_that_is_never_asked_excuses_nothing():
    def only_scales(loop):
        scaler = torch.amp.GradScaler("cpu")
        for loss in loop.losses():
            loop.optimizer.zero_grad(), scaler.scale(loss).backward()
            loop.optimizer.step()

    assert raised_by(only_scales, {"fault": "both"})[0].reached == 2
