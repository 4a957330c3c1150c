import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

from support import failure_of, text_of
from support.findings import Programs, adam, assert_found, assert_quiet, batch, mlp, train

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike


def deep():
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))


def error_of(model, scale=1.0):
    x, _ = batch()
    return scale * F.mse_loss(model(x), x)


@fault("diverging", "has exploded", "weights have grown", "lower the learning rate from 1")
def a_rate_that_is_too_high():
    model = deep()
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)  # <- blame
    train(optimizer, lambda: error_of(model), steps=40)


@fault("diverging", "had risen from 0.001 to 1")
def a_schedule_that_raises_the_rate():
    model = deep()
    optimizer = adam(model, lr=1e-3)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1000 if step > 5 else 1)
    for _ in range(40):
        train(optimizer, lambda: error_of(model), steps=1)
        schedule.step()  # <- blame


def beside_a_calm_model(model, optimizer, calm_steps):
    calm = mlp(6)
    calm_optimizer = adam(calm, lr=1e-3)
    for _ in range(40):
        calm.zero_grad(), model.zero_grad()
        (error_of(calm) + error_of(model)).backward()
        calm_optimizer.step(), optimizer.step()
        train(calm_optimizer, lambda: error_of(calm), steps=calm_steps)


@fault("diverging", "lower the learning rate from 1")
def the_second_of_two_optimizers():
    model = deep()
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)  # <- blame
    beside_a_calm_model(model, optimizer, calm_steps=0)


@fault("diverging", "lower the learning rate from 1")
def an_optimizer_that_steps_less_often_than_another():
    model = deep()
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)  # <- blame
    beside_a_calm_model(model, optimizer, calm_steps=5)


@fault("diverging", "of 12 weights have grown", "lower the learning rate from 1")
def a_sharded_model():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        model = fully_shard(deep(), mesh=dist.init_device_mesh("cpu", (1,)))
        optimizer = torch.optim.Adam(model.parameters(), lr=1.0)  # <- blame
        train(optimizer, lambda: error_of(model), steps=40)
    finally:
        dist.destroy_process_group()


@look_alike
def a_spike_that_passes():
    model, scales = mlp(6), iter([1.0] * 9 + [1e6] + [1.0] * 40)
    train(adam(model), lambda: error_of(model, next(scales)), steps=50)


@look_alike
def a_new_stage_with_a_larger_loss():
    model, scales = mlp(6), iter([1.0] * 9 + [1e4] * 41)
    train(adam(model, lr=1e-3), lambda: error_of(model, next(scales)), steps=50)


def test_a_later_report_shows_the_largest_spike():
    def program():
        model, rows = mlp(6), torch.randn(60, 6)
        rows[21], rows[45] = 1e3, 1e2
        for x in DataLoader(rows, batch_size=4):
            F.mse_loss(model(x), x).backward()
        model(torch.ones(7))

    report = failure_of(program)
    assert report["evidence"]["spike"]["loss"] == pytest.approx(2.5e5, rel=0.01)
    assert "was usual, in backward call 6, on dataset indices 20, 21, 22, 23." in text_of(report)


@pytest.mark.parametrize("program", programs.faulty)
def test_a_fault_is_found(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_not(program):
    assert_quiet(program)
