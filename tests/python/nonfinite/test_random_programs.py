"""One fault at a known line, in random programs that are full of harmless masks."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchblame

# Each line keeps `x` finite and moderate.
HARMLESS = [
    "x = (x @ w).tanh()",
    "x = x.t().contiguous().t() + 0.5",
    "x = torch.cat(x.chunk(2)[::-1])",
    "x = x.clone(); x[:, 0].mul_(0.5)",
    "x = F.layer_norm(x, x.shape[1:])",
    "x = x.masked_fill(future, -torch.inf).softmax(1)",
    "x = (x + (~future).float().log()).softmax(1)",
    "x = x + torch.where(future, 0.0, 1 / (~future).float())",
    "x = x + (future / future).nanmean()",
    "x = x + F.log_softmax(x + outside_mask, 1).exp()",
]
# Harmless while `on` is 0. Each leaves a NaN, or an Inf that the next line turns into one.
FAULTS = [
    "x = x * (x.abs() * 0 + 200 * on).exp()",
    "x = x + (x.abs() + 1 - 50 * on).sqrt()",
    "x = x + torch.full_like(x, 1 - on).log()",
    "x = (x.abs() + 1) / (1 - on)",
    "x = x + (x - x.detach() + 1 - on).sqrt()",
    "x = x.clone(); x[-1, 0].abs_().add_(1).mul_(1 - on).log_()",
]
lines = st.lists(st.sampled_from(HARMLESS), max_size=6)


def run(source, size, schedule, scan):
    torch.manual_seed(0)
    future = torch.ones(size, size, dtype=torch.bool).triu(1)
    outside = torch.from_numpy(
        torch.zeros(size, size).masked_fill(future, -torch.inf).numpy().copy()
    )
    w = torch.randn(size, size, requires_grad=True)
    code = compile(source, "<program>", "exec")
    with torchblame.detect_anomaly(scan=scan):
        for on in schedule:
            names = {
                "torch": torch,
                "F": torch.nn.functional,
                "future": future,
                "outside_mask": outside,
                "w": w,
            }
            exec(code, {**names, "x": w.sin(), "on": on})


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
@settings(derandomize=True, max_examples=120, deadline=None, database=None)
@given(lines, st.sampled_from(FAULTS), lines, st.sampled_from([4, 96]), st.integers(1, 3))
def test_the_planted_line_is_blamed_and_only_then(scan, before, fault, after, size, healthy_steps):
    ending = "(x * torch.rand_like(x)).sum().backward()"
    source = "\n".join([*before, fault, "x = 2 * x - x", *after, ending])
    run(source, size, [0, 0], scan)
    with pytest.raises(torchblame.AnomalyError) as caught:
        run(source, size, [0] * healthy_steps + [1], scan)
    blame = torchblame.report_of(caught.value).to_dict()["blame"]
    assert (blame["file"], blame["line"]) == ("<program>", len(before) + 1), str(caught.value)
