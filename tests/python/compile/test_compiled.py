"""Checks, callbacks and watching under ``torch.compile``."""

import functools

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import torchblame
from support import failure_of, mark_at, related_marks, report_of
from torchblame import AnomalyError, CheckError
from torchblame.debug import callback

below = torchblame.predicate(
    "template <class T> bool below(T x, T top, int64_t n) { return x < top + n; }", top=5.0, n=0
)


@pytest.fixture(params=["aot_eager", "inductor"])
def compiled(request):
    return functools.partial(torch.compile, backend=request.param, fullgraph=True, dynamic=True)


class Checked(nn.Module):
    def forward(self, x):
        torchblame.check(x > 0, "positive")  # <- check
        below(x, top=50.0, n=x.shape[0])  # <- predicate
        torchblame.check_finite((x - 1).log())  # <- finite
        return x * 2


def test_checks_survive_and_keep_their_line_and_module(compiled):
    model = compiled(nn.Sequential(nn.Identity(), Checked()))
    model(torch.full((3,), 2.0, requires_grad=True)).sum().backward()
    for value, error, mark in (
        (-1.0, CheckError, "check"),
        (54.0, CheckError, "predicate"),
        (1.0, AnomalyError, "finite"),
    ):
        with pytest.raises(error) as caught:
            model(torch.full((4,), value, requires_grad=True))
        blame = report_of(caught.value)["blame"]
        assert (mark_at(blame), blame["module"]) == (mark, "1")
    assert counters["stats"]["unique_graphs"] == 1


def test_one_graph_names_each_of_the_modules_that_share_it():
    torch.compiler.reset()
    model = nn.Sequential(Checked(), Checked())
    for block in model:
        block.compile(backend="aot_eager", fullgraph=True)
    assert failure_of(model, torch.full((2,), 40.0))["blame"]["module"] == "1"


def test_callbacks_run_on_every_call_in_order_with_real_values(compiled, capsys):
    def make(seen):
        def program(x):
            y = x + 1
            callback(lambda *args: seen.append(args), y, "tag", x.shape, 0.5)  # <- here
            y.mul_(2)
            torchblame.debug.print(y)
            torchblame.debug.callback(print, x.shape[0] * 2)
            return x.sum()

        return program

    eager, first, second = [], [], []
    make(eager)(torch.ones(2))
    expected = capsys.readouterr().out
    assert expected.splitlines()[0].endswith(": (2,), torch.float32, tensor([4., 4.])")
    program = compiled(make(first))
    program(torch.ones(2))
    assert capsys.readouterr().out == expected
    program(torch.zeros(3))
    assert counters["stats"]["unique_graphs"] == 1
    compiled(make(second))(torch.ones(2))
    assert [(y.tolist(), *rest) for _, y, *rest in first] == [
        ([2, 2], "tag", (2,), 0.5),
        ([1, 1, 1], "tag", (3,), 0.5),
    ]
    file, line = first[0][0].rsplit(":", 1)
    assert (
        mark_at({"file": file, "line": int(line)}) == "here"
        and eager[0][0] == second[0][0] == first[0][0]
    )


def test_an_error_in_a_callback_has_both_lines(compiled):
    def refuse(location, x):
        raise ValueError("no")  # <- blame

    def program(x):
        torchblame.debug.callback(refuse, x)  # <- placed
        return x + 1

    with pytest.raises(ValueError, match="no") as caught:
        compiled(program)(torch.ones(2))
    report = report_of(caught.value)
    assert mark_at(report["blame"]) == "blame" and "placed" in related_marks(report)
    assert caught.traceback[-1].name == "refuse"


def test_wrong_types_name_what_was_expected():
    with pytest.raises(TypeError, match="expects a tensor, got int"):
        torchblame.debug.print(1)
    with pytest.raises(TypeError, match="expects a callable first, got Tensor"):
        torchblame.debug.callback(torch.ones(1))


class Attention(nn.Module):
    def forward(self, x):
        future = torch.ones_like(x, dtype=torch.bool).triu(1)
        return x.sqrt().masked_fill(future, -torch.inf).softmax(1)


@pytest.mark.parametrize("value", [-1.0, 0.0], ids=["forward", "backward"])
def test_code_that_was_compiled_before_watching_is_blamed_as_a_call_and_not_recompiled(
    compiled, value
):
    model = compiled(Attention())

    def program(value):
        x = torch.full((3, 3), value, requires_grad=True) * 1
        y = model(x)  # <- blame
        (y * y).sum().backward()

    program(1.0)
    with torchblame.detect_anomaly():
        program(1.0)
    report = failure_of(program, value, raises=AnomalyError)
    assert mark_at(report["blame"]) == "blame" and counters["stats"]["unique_graphs"] == 1
    assert any("TORCH_COMPILE_DISABLE" in line for line in report["help"])


def test_a_compiled_training_step_is_left_as_it_is():
    def train(scope):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())

        @torch.compile(backend="aot_eager")
        def step():
            model(torch.ones(2)).square().sum().backward()
            optimizer.step()

        with scope:
            step(), step()
        return model.weight.tolist(), counters["stats"]["unique_graphs"]

    assert train(torchblame.detect_anomaly()) == train(torch.enable_grad())
