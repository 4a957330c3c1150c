"""A loop that makes new tensors for its weights is not forgiven for filling them with NaN."""

import collections
import logging

import pytest
import torch

import torchblame
from support import failure_of, mark_at
from support.runs import run_job

SCANS = ["every_op", "at_backward"]


def loss_of(w, is_bad):
    return (w - 1).square().sum() + (w.square().sum() + (-99 if is_bad else 1)).sqrt()  # <- blame


def through_data(steps, bad):
    w, best = torch.zeros(4, requires_grad=True), 1e9
    for step in range(steps):
        loss = loss_of(w, step == bad)
        loss.backward()
        if loss < best:
            best = loss.item()
        w.data = w.data - 0.01 * w.grad
        w.grad.zero_()
    return w


def of_a_module(steps, bad):
    layer, best = torch.nn.Linear(4, 1, bias=False), 1e9
    for step in range(steps):
        loss = loss_of(layer.weight, step == bad) + layer(torch.zeros(4)).sum()
        loss.backward()
        best = min(best, loss.detach())
        layer.weight.data = layer.weight.data * 0.99 - 0.01 * layer.weight.grad
        layer.zero_grad()
    return layer


def with_torch_func(steps, bad):
    weights, best = {"w": torch.zeros(4)}, 1e9
    differentiate = torch.func.grad_and_value(lambda each, is_bad: loss_of(each["w"], is_bad))
    for step in range(steps):
        slopes, loss = differentiate(weights, step == bad)
        if loss < best:
            best = loss
        weights = {name: (w - 0.01 * slopes[name]).clamp(-9, 9) for name, w in weights.items()}
    return weights


def beside_a_healthy_model(steps, bad):
    models = [torch.zeros(4, requires_grad=True) for _ in range(2)]
    for step in range(steps):
        for number, w in enumerate(models):
            (slope,) = torch.autograd.grad(loss_of(w, (number, step) == (0, bad)), w)
            models[number] = (w - 0.01 * slope).detach().requires_grad_()
    return models


def with_a_test_that_only_prints(steps, bad):
    w = torch.zeros(4, requires_grad=True)
    for step in range(steps):
        loss = loss_of(w, step == bad)
        (slope,) = torch.autograd.grad(loss, w)
        if loss.isnan():
            print("the loss is NaN")
        w = (w - 0.01 * slope).detach().requires_grad_()
    return w


LOOPS = [
    through_data,
    of_a_module,
    with_torch_func,
    beside_a_healthy_model,
    with_a_test_that_only_prints,
]


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize(("steps", "bad"), [(30, 5), (120, 5), (6, 5)], ids=["30", "120", "last"])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("keeps", [None, 0], ids=["kept", "freed"])
def test_weights_that_end_as_nan_raise(keeps, loop, steps, bad, scan, caplog):
    if (keeps, loop, steps) == (0, with_a_test_that_only_prints, 6):
        steps += 1  # A program that tests its last step and keeps nothing may have rejected it.
    kept = collections.deque(maxlen=keeps)
    report = failure_of(
        lambda: kept.append(loop(steps, bad)),
        raises=torchblame.AnomalyError,
        max_skips="auto",
        scan=scan,
    )
    assert mark_at(report["blame"]) == "blame" and "The run goes on" not in caplog.text


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("loop", LOOPS)
def test_the_same_loops_are_left_alone_while_they_are_healthy(loop, scan, caplog):
    with torchblame.detect_anomaly(max_skips="auto", scan=scan):
        loop(8, None)
    assert caplog.text == ""


@pytest.mark.parametrize("scan", SCANS)
def test_rebinding_a_parameter_is_a_step_although_only_the_loss_is_bad(scan, caplog):
    def train(skips):
        layer = torch.nn.Linear(4, 1)
        for step in range(5):
            layer.zero_grad()
            loss = (layer(torch.ones(4)) + 1e6 * (step == 2)).half().sum()  # <- blame
            loss.backward()
            if loss > 1e4 and skips:
                continue
            for weight in layer.parameters():
                weight.data = weight.data - 0.01 * weight.grad

    options = {"max_skips": "auto", "scan": scan}
    report = failure_of(lambda: train(skips=False), raises=torchblame.AnomalyError, **options)
    assert mark_at(report["blame"]) == "blame" and "The run goes on" not in caplog.text
    with torchblame.detect_anomaly(**options):
        train(skips=True)
    assert "The run goes on" in caplog.text


def sampler(diverging, rejected):
    """Each trajectory rebinds its position, and one that has diverged is rejected."""
    position = torch.zeros(4)
    for trajectory in range(8):
        proposal = position.clone().requires_grad_()
        for leap in range(5):
            energy = loss_of(proposal, trajectory in diverging and leap == 1)
            (slope,) = torch.autograd.grad(energy, proposal)
            proposal = (proposal - 0.01 * slope).detach().requires_grad_()
        if energy < 1e9:
            position = proposal.detach()
        else:
            rejected.append(proposal)


def line_search(diverging, rejected):
    w = torch.zeros(4, requires_grad=True)
    for step in range(8):
        (slope,) = torch.autograd.grad(loss_of(w, step in diverging), w)
        candidate = (w - 0.01 * slope).detach().requires_grad_()
        if candidate.isfinite().all():
            w = candidate
        else:
            rejected += [w, candidate]


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("diverging", [{2}, {2, 7}], ids=["early", "last"])
@pytest.mark.parametrize("program", [sampler, line_search])
def test_a_program_that_rejects_the_bad_tensor_goes_on(program, diverging, scan, caplog):
    rejected = []
    with caplog.at_level(logging.WARNING), torchblame.detect_anomaly(max_skips="auto", scan=scan):
        program(diverging, rejected)
    assert rejected and "The run goes on" in caplog.text


@pytest.mark.parametrize("scan", SCANS)
def test_a_nan_that_the_last_update_has_computed_fails_the_run(scan, tmp_path):
    job = run_job(tmp_path, """
        import torch
        w = torch.ones(4)
        for step in range(4):
            slope = torch.func.grad(lambda w: (w * (3 - step)).sum())(w)
            direction = slope / slope.norm()  # <- blame
            w = w - 0.1 * direction
    """, flags=["--scan", scan])  # fmt: skip
    assert (job.status, job.blamed) == (1, "blame") and "in the place of a weight" in job.stderr


@pytest.mark.parametrize("update", ["w = w - step", "w.data = w.data - step", "w.data.sub_(step)"])
def test_it_does_so_if_the_weights_are_freed_before_the_end(update, tmp_path):
    job = run_job(tmp_path, f"""
        import torch
        def main():
            w = torch.ones(4, requires_grad=True)
            for number in range(4):
                (slope,) = torch.autograd.grad((w * (3 - number)).sum(), w)
                step = slope / slope.norm()  # <- blame
                {update}
        main()
    """)  # fmt: skip
    assert (job.status, job.blamed, job.times_shown) == (1, "blame", 1), job.stderr


def test_a_statistic_of_healthy_weights_is_no_weight(tmp_path):
    job = run_job(tmp_path, """
        import torch
        w = torch.tensor([0.0, 1.0])
        for step in range(4):
            w = w - 0.1 * torch.func.grad(lambda w: w.square().sum())(w)
        signs = w / w.abs()
        shifted = w + signs
        print(shifted.nansum())
    """)  # fmt: skip
    assert (job.status, job.stderr) == (0, "")


def test_gradient_caching_may_test_its_step_after_the_second_pass(caplog):
    layer = torch.nn.Linear(4, 4)
    with torchblame.detect_anomaly(max_skips="auto"):
        for step in range(4):
            cached = layer(torch.ones(4)).detach().requires_grad_()
            loss_of(cached, step == 2).backward()
            layer(torch.ones(4)).backward(cached.grad)
            if layer.weight.grad.isfinite().all():
                layer.weight.data = layer.weight.data - 0.01 * layer.weight.grad
            layer.zero_grad()
    assert layer.weight.isfinite().all() and "The run goes on" in caplog.text


def test_a_loop_without_an_optimizer_may_test_its_step_after_it_has_accumulated(caplog):
    w = torch.zeros(4, requires_grad=True)
    with torchblame.detect_anomaly(max_skips="auto"):
        for step in range(4):
            for part in range(3):
                loss_of(w, (step, part) == (2, 0)).backward()
            if w.grad.isfinite().all():
                w.data = w.data - 0.01 * w.grad
            w.grad = None
    assert w.isfinite().all() and "The run goes on" in caplog.text
