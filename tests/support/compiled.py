"""Models with a fault inside, and a loop that trains them compiled or not."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import failure_of
from torchblame import AnomalyError

WIDTH = 4
aot_eager = functools.partial(torch.compile, backend="aot_eager")


def healthy(rows=3):
    return torch.rand(rows, WIDTH) + 1


def with_row(value, rows=3):
    batch = healthy(rows)
    batch[1] = value
    return batch


def train(model, batches, parameters=None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), 0.001)
    for batch in batches:
        loss = model(batch).float().square().mean()  # <- call
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def alarm_of(build, bad, prepare=aot_eager, device="cpu", **options):
    """The report of two healthy steps, and of a third in which one row is ``bad``."""

    def program():
        torch.manual_seed(0)
        model = build().to(device)
        batches = (each.to(device) for each in (healthy(), healthy(), with_row(bad)))
        train(prepare(model), batches, list(model.parameters()))

    return failure_of(program, raises=AnomalyError, **options)


def by_blocks(model):
    for block in model:
        block.compile(backend="aot_eager")
    return model


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(WIDTH))


class Logarithm(Scaled):
    def forward(self, x):
        return (x * self.gain).log()  # <- blame


class Root(Scaled):
    def forward(self, x):
        size = (x * self.gain).square().sum(1, keepdim=True).sqrt()  # <- blame
        return x + size


class Softmax(Scaled):
    def forward(self, x):
        grown = (x * self.gain).exp()  # <- blame
        return grown / grown.sum(1, keepdim=True)


class Unselected(Scaled):
    def forward(self, x):
        logs = (x * self.gain).log()  # <- blame
        return torch.where(x > 0, logs, 0.0)


class Broken(Scaled):
    def forward(self, x):
        x = x * self.gain
        torch._dynamo.graph_break()
        inverse = 1 / x  # <- blame
        torch._dynamo.graph_break()
        return inverse - inverse


class Dropped(Scaled):
    def forward(self, x):
        kept = (
            F.dropout(x * self.gain, 0.5)
            + torch.rand_like(x)
            + torch.randn(x.shape, device=x.device).abs()
        )
        return (kept + 0.1).sqrt()  # <- blame


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Root()

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


class Smooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return F.softplus(x)

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        return upstream * x.exp() / (1 + x.exp())  # <- blame


class Custom(Scaled):
    def forward(self, x):
        return Smooth.apply(x * self.gain)


class Normalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.log, self.norm = Logarithm(), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.norm(self.log(x))


class Chosen(Scaled):
    def forward(self, x):
        def logarithm(x):
            return x.log()  # <- blame

        return torch.cond(x.shape[0] * x.abs().sum() > 0, logarithm, torch.sin, (x * self.gain,))


class Autocast(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return super().forward(x.log())  # <- blame


# Each has the value of the row that breaks it.
FAULTS = {
    Logarithm: -1.0,
    Root: 0.0,
    Softmax: 200.0,
    Unselected: 0.0,
    Broken: 0.0,
    Dropped: -50.0,
    Checkpointed: 0.0,
    Custom: 200.0,
    Normalised: -1.0,
    Chosen: -1.0,
    Autocast: -1.0,
}
