"""Without our own kernels. ROCm and XPU always take this path."""

import os

import pytest
import torch
from torch import nn

import torchblame
from support import alarms_of, failure_of, mark_at
from support.faults import FAULTS, HEALTHY
from support.findings import diverge, findings_of
from support.gpu import flags, in_process, needs_stub, stub
from torchblame import AnomalyError, CheckError, check

pytestmark = needs_stub


def lose_driver():
    stub.configure("cuDeviceGet", 3)


@pytest.mark.parametrize("call", ["cuDeviceGet", "cuModuleLoadData", "cuLaunchKernel"])
def test_a_fault_of_ours_warns_once_and_drops_no_check(call, capfd):
    stub.configure(call, 3)
    for _ in range(2):
        with pytest.raises(CheckError):
            check(flags(1, 0))
    failure_of(FAULTS["infinite_slope"].program, "cuda", raises=AnomalyError)
    warnings = capfd.readouterr().err
    assert warnings.count("its GPU path has failed") == 1 and call in warnings


@pytest.mark.parametrize("name", ["infinite_slope", "bad_loss_with_finite_gradient"])
def test_the_report_says_that_it_knows_no_line(name):
    lose_driver()
    report = failure_of(FAULTS[name].program, "cuda", raises=AnomalyError)
    assert report["blame"]["line"] is None and report["message"].endswith(
        "a line that is not known"
    )
    assert "cannot scan the results of ops on cuda:0" in report["notes"][0]


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    lose_driver()
    assert alarms_of(HEALTHY[name], "cuda") == []


def test_a_backward_pass_costs_one_wait_and_a_few_bytes():
    lose_driver()
    model, x = (
        nn.Sequential(*(nn.Linear(64, 64) for _ in range(5))).cuda(),
        torch.ones(2, 64).cuda(),
    )
    with torchblame.detect_anomaly():
        counts = stub.counts_of(lambda: model(x).sum().backward())
    tested, sizes = 11, 20  # The loss and ten gradients, and those again with their weights.
    assert (counts["torch_waits"], counts["bytes_to_host"]) == (1, (tested + sizes) * 4)


@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.parametrize(("calm_steps", "line"), [(0, "rate"), (60, "schedule")])
def test_a_loss_that_explodes_is_found(calm_steps, line, parts):
    lose_driver()
    (finding,) = findings_of(lambda: diverge(calm_steps=calm_steps, parts=parts))
    assert (finding["code"], mark_at(finding["blame"])) == ("diverging", line)


def test_the_sizes_of_weights_add_no_wait_to_any_step():
    lose_driver()
    found = []
    with torchblame.detect_anomaly(on_finding=found.append):
        waits = [each["torch_waits"] for each in diverge(stub.counts_of)]
    assert set(waits) == {1} and len(found) == 1


def test_sizes_that_a_dead_context_leaves_behind_do_not_abort_the_program():
    ended = in_process("""
        stub.configure("cuDeviceGet", 3)
        model = torch.nn.Linear(2, 2).cuda()
        try:
            with torchblame.detect_anomaly():
                for _ in range(3):
                    model(torch.ones(2, 2).cuda()).sum().backward()
                torch._assert_async(flags(0)[0]), model.bias.cpu()
        except RuntimeError as error:
            print("caught", *error.__notes__)
    """)
    assert ended.returncode == 0 and "must restart" in ended.stdout, ended.stderr
    assert "CUDA warning" not in ended.stderr


def test_a_forked_child_leaves_the_copies_of_sizes_alone():
    lose_driver()
    model = nn.Linear(2, 2).cuda()
    with torchblame.detect_anomaly():
        for _ in range(3):
            model(torch.ones(2, 2).cuda()).sum().backward()
        child = os.fork()
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("is_torchs", [True, False])
def test_a_held_alarm_is_not_lost(is_torchs):
    class Own(torch.optim.SGD):
        def step(self):
            super().step()

    def program():
        w = torch.zeros(2, device="cuda", requires_grad=True)
        optimizer = (torch.optim.SGD if is_torchs else Own)([w])
        (w / w).sum().backward(), optimizer.step()

    lose_driver()
    assert "is NaN" in failure_of(program, raises=AnomalyError, max_skips="auto")["message"]


def test_a_capture_is_not_broken():
    lose_driver()
    model, x, graph = nn.Linear(2, 2).cuda(), torch.ones(2, 2).cuda(), torch.cuda.CUDAGraph()
    with torchblame.detect_anomaly():
        model(x).sum().backward(), model.zero_grad()
        with torch.cuda.graph(graph):
            model(x).sum().backward()
        graph.replay()
    assert model.bias.grad.tolist() == [2, 2]


def test_pages_that_cannot_be_registered_are_allocated_by_the_driver(capfd):
    stub.configure("cuMemHostRegister_v2", 1)
    report = failure_of(FAULTS["infinite_slope"].program, "cuda", raises=AnomalyError)
    assert report["blame"]["line"] and "has failed" not in capfd.readouterr().err
