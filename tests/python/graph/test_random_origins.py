"""A wrong dtype or shape at a known line, some ops before it is rejected."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import failure_of, text_of

# Each line keeps the dtype and the shape of `x`, whatever they are.
CARRIERS = [
    "x = x * 2 + 1",
    "x = x.tanh()",
    "x = x.clone(); x.mul_(0.5)",
    "x = x.detach()",
    "x = x.flip(0)",
    "x = torch.where(x > 0, x, -x)",
    "x = F.dropout(x, 0.1)",
    "x = x.softmax(-1)",
    "x = F.layer_norm(x, x.shape[-1:])",
    "x = x - x.mean()",
    "x = x * weight",
    "other = torch.randn(5, 7).double().t()",
    "[torch.ones(3) + 1 for _ in range(300)]",
]
FAULTS = [
    "x = x.double()",
    "x = x + torch.from_numpy(numpy.ones(6))",
    "x = x.to(torch.bfloat16)",
    "x = x[:, :5]",
    "x = torch.cat([x, x], 1)",
    "x = x.t()",
    "x = x.reshape(2, 12)",
    "x = x @ torch.ones(6, 3)",
    "x = F.pad(x, (0, 1))",
]
lines = st.lists(st.sampled_from(CARRIERS), max_size=6)


def run(source, has_graph):
    names = {"torch": torch, "F": torch.nn.functional, "numpy": pytest.importorskip("numpy")}
    names.update(x=torch.randn(4, 6), weight=torch.ones((), requires_grad=True))
    with torch.set_grad_enabled(has_graph):
        exec(compile(source, "<program>", "exec"), {**names, "layer": torch.nn.Linear(6, 2)})


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(lines, st.sampled_from(FAULTS), lines, st.booleans())
def test_the_planted_line_is_the_origin(before, fault, after, has_graph):
    # A tensor of a graph is followed through about a thousand ops.
    after = [line for line in after if not (has_graph and "range" in line)]
    run("\n".join([*before, *after, "layer(x)"]), has_graph)
    report = failure_of(run, "\n".join([*before, fault, *after, "layer(x)"]), has_graph)
    origin = report["related"][0]
    assert (origin["file"], origin["line"]) == ("<program>", len(before) + 1), text_of(report)
    assert report["evidence"]["offenders"][0]["introduction"]["reach"] == "introduced"
