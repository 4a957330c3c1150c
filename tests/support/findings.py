"""Small training runs for the tests of findings."""

import torch
import torch.nn.functional as F
from torch import nn

import torchblame
from support import mark_at, text_of

STEPS = 20  # Every finding must have come by then.


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, outputs))


def batch(device=None):
    x = torch.randn(12, 6, device=device)
    return x, x[:, :3].argmax(1)


def fit(model):
    x, labels = batch()
    return F.cross_entropy(model(x), labels)


def adam(*modules, lr=1e-2):
    return torch.optim.Adam([each for module in modules for each in module.parameters()], lr=lr)


def train(optimizer, loss_of, steps=STEPS, after=lambda: None):
    for _ in range(steps):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()  # <- step
        after()


def findings_of(program, *args, **options):
    reports = []
    with torchblame.detect_anomaly(on_finding=reports.append, **options):
        program(*args)
    return [report.to_dict() for report in reports]


class Programs:
    """The faulty programs of a test file, and the healthy ones that look like them."""

    def __init__(self):
        self.faulty, self.healthy = [], []

    def fault(self, code, *words, line="blame"):
        def add(program):
            self.faulty.append(program)
            program.expected = code, line, words
            return program

        return add

    def look_alike(self, program):
        self.healthy.append(program)
        return program


def assert_found(program, **options):
    code, line, words = program.expected
    found = findings_of(program, **options)
    texts = [text_of(each) for each in found]
    assert [(each["code"], mark_at(each["blame"])) for each in found] == [(code, line)], texts
    assert [word for word in words if word not in texts[0]] == [], texts[0]


def assert_quiet(program, **options):
    assert [text_of(each) for each in findings_of(program, **options)] == []


def diverge(take_step=lambda step: step(), device="cuda", calm_steps=0, width=6, parts=1):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(6))).to(device)
    x = torch.randn(8, width).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)  # <- rate
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1e-3 if n < calm_steps else 1)

    def step():
        for _ in range(parts):
            F.mse_loss(model(x), x).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()  # <- schedule

    # Losses are followed for each line that calls backward, so the first steps share this one.
    return [take_step(step) for _ in range(calm_steps + 42)][2:]
