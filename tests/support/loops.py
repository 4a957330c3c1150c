"""A tiny training loop with bad steps, for the tests of recovery."""

import gc

import torch
from torch import nn

from support import failure_of, mark_at
from torchblame import AnomalyError

STEPS = 6


class Loop:
    """Has a bad gradient, or a bad loss, at the steps in ``bad``."""

    def __init__(self, fault="gradient", bad=(2,), optimizer=torch.optim.SGD):
        torch.manual_seed(0)
        self.model, self.fault, self.bad = nn.Linear(2, 1), fault, bad
        self.parameters = list(self.model.parameters())
        self.optimizer = optimizer and optimizer(self.parameters, lr=0.01)
        self.reached = None

    def losses(self, steps=STEPS):
        for self.reached in range(steps):
            yield self.loss()

    def loss(self):
        square = self.model(torch.ones(2)).square().sum()
        factor = {"gradient": 0, "both": -1, "loss": 1}[self.fault] if self.is_bad() else 1
        offset = torch.tensor(-1.0 if self.is_bad() and self.fault == "loss" else 1.0)
        return (square * factor).sqrt() + offset.log()  # <- blame

    def is_bad(self):
        return self.reached in self.bad

    def descend_by_hand(self):
        for each in self.parameters:
            each.data -= 0.01 * each.grad

    def is_finite(self):
        return all(each.isfinite().all() for each in self.parameters)


def raised_by(program, loop_options):
    loops = []
    gc.collect()  # The optimizers of earlier tests would count as the program's.

    def run():
        loops.append(Loop(**loop_options))
        program(loops[0])

    report = failure_of(run, raises=AnomalyError, max_skips="auto")
    assert mark_at(report["blame"]) == "blame"
    return loops[0], report
