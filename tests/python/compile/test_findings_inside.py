"""Findings see the ops inside a compiled model."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import mark_at
from support.compiled import aot_eager
from support.findings import adam, batch, findings_of, fit, train


class Model(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(6, 3), nn.Linear(3, 3), between

    def forward(self, x):
        return self.between(self.first(x), self.second)


def rounded(x, head):
    return head(x.round())  # <- blame


def through_numpy(x, head):
    array = x.detach().numpy()  # <- blame
    return head(torch.from_numpy(np.tanh(array)))


def threshold(x, head):
    return head((x > 0).float())  # <- blame


def squashed(x, head):
    return head(x).softmax(1)  # <- blame


def straight_through(x, head):
    return head(x + (x.round() - x).detach())


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def custom_rounding(x, head):
    return head(Rounding.apply(x) + x.round())


def frozen_on_purpose(x, head):
    return head(x.detach())


def data_dependent(x, head):
    return head(x + x[x > 0].sum())


def codes_of(between, **options):
    def program():
        model = Model(between)
        compiled = aot_eager(model)
        train(adam(model), lambda: fit(compiled))

    return [(each["code"], mark_at(each["blame"])) for each in findings_of(program, **options)]


@pytest.mark.parametrize(
    ("between", "code"),
    [
        (rounded, "flat-op"),
        (through_numpy, "cut-weight"),
        (threshold, "cut-weight"),
        (squashed, "squashed-twice"),
    ],
)
def test_the_line_inside_is_named(between, code, scan):
    assert codes_of(between, scan=scan) == [(code, "blame")]


@pytest.mark.parametrize(
    "between", [straight_through, custom_rounding, frozen_on_purpose, data_dependent]
)
def test_a_look_alike_is_left_alone(between):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert codes_of(between) == []


def test_the_module_inside_is_named():
    def program():
        model = nn.Sequential(nn.Identity(), Model(rounded))
        compiled = aot_eager(model)
        train(adam(model), lambda: fit(compiled))

    assert [each["blame"]["module"] for each in findings_of(program)] == ["1"]


def test_a_dead_term_of_a_compiled_loss():
    @aot_eager
    def loss_of(model, x, labels):
        penalty = model.weight.abs().sum().detach()  # <- blame
        return F.cross_entropy(model(x), labels) + penalty

    def program():
        model = nn.Linear(6, 3)
        train(adam(model), lambda: loss_of(model, *batch()))

    assert [(each["code"], mark_at(each["blame"])) for each in findings_of(program)] == [
        ("dead-loss-term", "blame")
    ]
