import random

import numpy as np
import pytest
import torch
import torch.utils.checkpoint
from torch import nn

import torchblame
from support import mark_at, report_of
from torchblame import AnomalyError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(2, 2)

    def forward(self, x, floor):
        return (self.fc(x).square() * floor).sqrt().sum()  # <- blame


@pytest.mark.parametrize("floor", [-1.0, 0.0], ids=["loss", "gradient"])
@pytest.mark.parametrize("backend", [None, "inductor"])
def test_names_the_line_with_the_same_random_numbers_and_intact_weights(backend, floor):
    torch.compiler.reset()
    model, draws = Net(), []
    forward = torch.compile(model, backend=backend) if backend else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torchblame.replay
    def step(floor):
        draws.append((torch.rand(1).item(), random.random(), np.random.rand()))
        loss = forward(torch.ones(2), torch.tensor(floor))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    assert torchblame.trace_of(step(1.0)) is None and len(draws) == 1
    before = model.fc.weight.clone()
    with pytest.raises(AnomalyError) as caught:
        step(floor)
    assert mark_at(report_of(caught.value)["blame"]) == "blame"
    assert len(draws) == 3 and draws[1] == draws[2] and torch.equal(model.fc.weight, before)


def test_says_when_the_fault_does_not_recur_and_still_keeps_the_weights():
    model, floors = Net(), iter([0.0, 1.0])
    before = model.fc.weight.clone()

    @torchblame.replay
    def step():
        model(torch.ones(2), next(floors)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()

    with pytest.raises(AnomalyError, match="did not reproduce") as caught:
        step()
    assert report_of(caught.value)["blame"]["line"] is None and torch.equal(model.fc.weight, before)


def test_says_when_the_step_had_changed_the_weights():
    model = Net()

    @torchblame.replay
    def step():
        for floor in (1.0, -1.0):
            model(torch.ones(2), floor).backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()

    with pytest.raises(
        AnomalyError, match=r"(?s)square root of a neg.*already changed the weights"
    ):
        step()


def test_a_step_that_only_returns_its_loss_and_other_errors():
    step = torchblame.replay(Net())
    with pytest.raises(AnomalyError, match="square root of a negative"):
        step(torch.ones(2), -1.0)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        step(torch.ones(3), 1.0)
    with pytest.raises(TypeError, match="expects a function, got int"):
        torchblame.replay(3)


def test_a_returned_loss_is_judged_although_the_step_has_called_grad():
    weight = torch.ones(3, requires_grad=True)

    @torchblame.replay
    def step(x):
        (slope,) = torch.autograd.grad((weight * x).sum(), x, create_graph=True)
        return (slope.sum() - 100).sqrt()  # <- blame

    with pytest.raises(AnomalyError) as caught:
        step(torch.ones(3, requires_grad=True))
    assert mark_at(report_of(caught.value)["blame"]) == "blame"


def test_the_rerun_starts_from_clean_gradients_under_reentrant_checkpointing():
    model = Net()

    @torchblame.replay
    def step():
        x = torch.ones(2, requires_grad=True)
        torch.utils.checkpoint.checkpoint(model, x, 0.0, use_reentrant=True).backward()

    with pytest.raises(AnomalyError, match="sqrt at zero"):
        step()
