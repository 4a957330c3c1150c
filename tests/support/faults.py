"""Small faulty and healthy programs, which must give the same answers on every device."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchblame
from support import mark_at, related_marks

FAULTS = {}
HEALTHY = {}


@dataclass
class Fault:
    program: object
    says: str
    module: str | None
    also: bool

    def verify(self, report, text):
        assert report["kind"] == "non_finite"
        assert mark_at(report["blame"]) == "blame", text
        assert not self.also or "also" in related_marks(report), text
        assert self.module is None or report["blame"]["module"] == self.module


def fault(says, module=None, also=False):
    """``says`` is in the text of the report."""

    def add(program):
        FAULTS[program.__name__] = Fault(program, says, module, also)

    return add


def healthy(program):
    HEALTHY[program.__name__] = program


def weight(device, *values):
    return torch.tensor(values or (1.0, 2.0, 3.0)).to(device).requires_grad_()


def data(device, *values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).to(device)


@fault("an overflow in exp", also=True)
def overflow_becomes_nan_later(device):
    grown = (weight(device) * 50).exp()  # <- blame
    share = grown / grown.sum()  # <- also
    share.sum().backward()


@fault("the log of a negative number")
def bad_loss_with_finite_gradient(device):
    logs = (-weight(device)).log()  # <- blame
    logs.sum().backward()


@fault("the gradient of sqrt at zero")
def infinite_slope(device):
    squares = (weight(device) - 1).square()
    roots = squares.sqrt()  # <- blame
    roots.sum().backward()


@fault("the log of zero")
def in_place_through_a_view(device):
    cloud = data(device, [1, 0], [2, 3])
    cloud[:, 1].log_()  # <- blame
    cloud.mul_(0.5)
    (cloud.t() * weight(device, 1.0, 2.0)).sum().backward()


@fault("0 / 0")
def born_steps_earlier(device):
    memory, w = torch.ones(4, 3).to(device), weight(device)
    memory[3] = data(device, 0, 1, 1) / data(device, 0, 1, 1)  # <- blame
    for row in memory:
        (row * w).sum().backward()


@fault("the square root of a negative number")
def clean_part_of_a_marked_storage(device):
    clean, _ = data(device, 1, 0.5, -1, -1).log().chunk(2)
    roots = clean.sqrt()  # <- blame
    (roots * weight(device, 1.0, 2.0)).sum().backward()


@fault("a fully masked softmax row", also=True)
def fully_masked_row(device):
    padding = torch.tensor([[False, True, True], [True] * 3]).to(device)
    scores = weight(device).expand(2, 3).masked_fill(padding, -math.inf)  # <- also
    weights = scores.softmax(1)  # <- blame
    weights.sum().backward()


@fault("an overflow in mul")
def new_overflow_beside_a_routine_mask(device):
    w = weight(device)
    for gain in (1.0, 1.0, 3e38):
        mask = data(device, 1, 1, 0).log()
        scores = w * gain  # <- blame
        (scores + mask).softmax(0)[0].backward()


@fault("a batch whose labels are all ignored")
def all_labels_ignored(device):
    labels = torch.tensor([-100]).to(device)
    loss = F.cross_entropy(weight(device)[None], labels)  # <- blame
    loss.backward()


@fault("the std of one sample")
def std_of_one(device):
    spread = weight(device, 2.0).std()  # <- blame
    (spread * 2).backward()


@fault("a negative base")
def fractional_power(device):
    roots = (weight(device) - 2).pow(1 / 3)  # <- blame
    roots.sum().backward()


@fault("where() and masks hide a bad value")
def unselected_branch(device):
    w = weight(device, 0.0, 1.0)
    logs = w.log()  # <- blame
    torch.where(w > 0, logs, 0.0).sum().backward()


@fault("an overflow in a cast to float16")
def narrowing_cast(device):
    narrow = (weight(device) * 1e5).half()  # <- blame
    narrow.float().sum().backward()


@fault("Adam's default, is 0 in float16")
def adam_in_float16(device):
    w = data(device, 1, 2, dtype=torch.float16).requires_grad_()
    optimizer = torch.optim.Adam([w], foreach=True)
    (w * 1e-4).sum().backward()
    optimizer.step()  # <- blame
    torchblame.flush()


@fault("the optimizer state exp_avg_sq of weight is +inf")
def optimizer_state_overflows(device):
    layer = nn.Linear(1, 1, bias=False).to(device)
    optimizer = torch.optim.Adam(layer.parameters(), foreach=False)
    layer(data(device, 1e25)).sum().backward()
    optimizer.step()  # <- blame
    torchblame.flush()


@fault("NaN, from 0 / 0")
def hand_written_update(device):
    layer = nn.Linear(2, 1).to(device)
    layer(torch.zeros(2).to(device)).sum().backward()
    direction = layer.weight.grad / layer.weight.grad.norm()  # <- blame
    layer.weight.data.sub_(direction)
    layer(torch.zeros(2).to(device)).sum().backward()


@fault("the buffer 1.running_", module="0")
def poisoned_statistics(device):
    class Exp(nn.Module):
        def forward(self, x):
            return x.exp()  # <- blame

    model = nn.Sequential(Exp(), nn.BatchNorm1d(1)).to(device)
    model(data(device, [1], [100]))
    torchblame.flush()


@fault("arrived from outside")
def bad_data(device):
    batch = torch.tensor([1.0, math.nan, 3.0])
    centred = batch - 1  # <- blame
    (centred.to(device) * weight(device)).sum().backward()


class Root(nn.Module):
    def forward(self, x):
        return (x - 2).sqrt()  # <- blame


@fault("the square root of a negative number", module="blocks.1")
def checkpointed(device):
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Identity(), Root()])})
    checkpoint(
        model["blocks"][1], weight(device), use_reentrant=False, preserve_rng_state=False
    ).sum().backward()


@fault("the gradient of sqrt at zero", module="0")
def reentrant_checkpoint(device):
    model = nn.Sequential(Root())
    checkpoint(
        model, weight(device, 2.0, 3.0), use_reentrant=True, preserve_rng_state=False
    ).sum().backward()


@fault("a division by zero", also=True)
def inside_a_hook(device):
    def hook(grad):
        return grad / (grad - 1)  # <- blame

    doubled = weight(device) * 2  # <- also
    doubled.register_hook(hook)
    doubled.sum().backward()


@fault("the result of grad() is +inf")
def result_of_grad(device):
    w = weight(device, 0.0)
    root = w.sqrt()  # <- blame
    torch.autograd.grad(root.sum(), w)


@fault("the gradient is +inf", also=True)
def second_derivative(device):
    w = weight(device, 0.0)
    power = w.pow(1.5)  # <- blame
    (slope,) = torch.autograd.grad(power.sum(), w, create_graph=True)  # <- also
    slope.sum().backward()


@fault("the loss is NaN")
def complex_values(device):
    spectrum = torch.complex(weight(device, 0.0, 1.0), data(device, 0, 1))
    phase = spectrum / spectrum.abs()  # <- blame
    torch.view_as_real(phase).sum().backward()


@healthy
def masks(device):
    future = torch.ones(3, 3, dtype=torch.bool).triu(1).to(device)
    scores = weight(device).expand(3, 3).masked_fill(future, -math.inf) + (~future).float().log()
    scores.softmax(1)[:, 0].sum().backward()


@healthy
def missing_labels(device):
    labels = data(device, 1, math.nan, 0)
    (weight(device) - labels.nan_to_num()).square().sum().backward()


@healthy
def nan_that_is_cleaned_in_time(device):
    w = weight(device)
    w.sum().backward()
    with torch.no_grad():
        w.sub_(2).log_().nan_to_num_(0.0, 0.0, 0.0)
    w.sum().backward()


@healthy
def deliberate_values_in_state(device):
    model = nn.Linear(2, 2).to(device)
    model.register_buffer("history", torch.full((3,), math.nan).to(device))
    model.transitions = nn.Parameter(data(device, 1, 0).log())
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()})
    with torch.no_grad():
        model.bias[0] = -math.inf
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for step in range(2):
        loss = (model(data(device, 1, 2)).exp() + model.transitions.exp()).sum()
        loss.backward()
        optimizer.step()
        model.history[step] = loss.detach()
