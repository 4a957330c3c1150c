"""Sentences of a report, each where it is true and where it nearly is."""

import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import torchblame
from support import (
    failure_of,
    mark_at,
    marks_of,
    python,
    report_of,
    run_watched,
    text_of,
    write_script,
)
from support.remedies import leaf

pytestmark = pytest.mark.filterwarnings("ignore")


def said(program, *args):
    return text_of(failure_of(program, *args))


@pytest.mark.parametrize(
    ("value", "sentence"),
    [
        (1.0, "The weights are intact."),
        (3e25, "finite, but as large as 3e+25"),
        (math.nan, "tensors, namely parameter 0.weight"),
    ],
)
def test_the_state_of_the_weights_counts_frozen_ones(value, sentence):
    model = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Tanh(), nn.Linear(1, 1))
    model[0].weight.numpy()[:] = value
    text = said(lambda: (model(torch.ones(1)) * 0).log().backward())
    assert sentence in text and text.count("The weights") == 1


def test_a_leaf_that_nothing_holds_is_not_called_a_weight(tmp_path):
    script = write_script(
        tmp_path, "import torch\ntorch.zeros(1, requires_grad=True).log().backward()"
    )
    assert "weights" not in " ".join(run_watched(script)[1]["notes"])


def test_rows_are_those_of_the_kind_that_is_named():
    def program():
        scale = torch.tensor([0.0, 0.0, 2.0, -1.0]).pow(-0.5)
        (leaf(1.0) * scale.masked_fill(scale == math.inf, 0)).sum().backward()

    assert "1 of 4 values became NaN, all in row 3" in said(program)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_buffer_is_in_a_checkpoint_only_if_it_is_persistent(persistent):
    def program():
        model.share.copy_(torch.zeros(1) / 0)
        model(torch.ones(1)).backward()

    model = nn.Linear(1, 1)
    model.register_buffer("share", torch.zeros(1), persistent=persistent)
    assert ("a checkpoint that is saved now" in said(program)) == persistent


def test_a_value_that_a_line_has_written_did_not_arrive():
    def program(is_written):
        data = torch.ones(3)
        if is_written:
            data[1] = math.nan
        else:
            data.numpy()[1] = math.nan
        (leaf(1.0) * data).sum().backward()

    assert "a NaN that this line put there" in said(program, True)
    assert "a NaN that arrived from outside" in said(program, False)
    assert "put there" in said(lambda: (leaf(1.0) * torch.full((1,), math.nan)).backward())


@pytest.mark.parametrize("since", ["nothing", "overwritten", "steps", "sent"])
def test_only_a_recent_collective_can_have_brought_a_value(since):
    def program():
        data = torch.ones(4)
        if since == "sent":
            data.numpy()[0] = math.nan
        dist.all_reduce(data)
        if since == "overwritten":
            data.copy_(torch.rand(4))
        for _ in range(3 if since == "steps" else 0):
            leaf(1.0).backward()
        data.numpy()[0] = math.nan
        (leaf(1.0) * data).sum().backward()

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        assert failure_of(program)["remote"] == (since == "nothing")
    finally:
        dist.destroy_process_group()


def test_operands_go_by_the_words_of_their_function():
    facts = failure_of(lambda: (leaf(1.0) / torch.zeros(1)).backward())["facts"]
    assert [fact.partition(":")[0] for fact in facts] == ["numerator", "divisor"]
    facts = failure_of(lambda: leaf(0.0).sqrt().backward())["facts"]
    assert facts[1].startswith("incoming gradient:") and facts[2].startswith(
        "divisor (twice the root):"
    )
    text = said(lambda: torch.linalg.cholesky(torch.zeros(2, 2)))
    assert "from cholesky" in text and "check_errors" not in text and "info" not in text


def test_a_product_in_backward_calls_nothing_the_gradient_that_is_not():
    text = said(lambda: (leaf(1.0) / leaf(1e-30)).backward())
    assert "DivBackward0" in text and "incoming gradient" not in text


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
def test_the_line_that_has_rounded_to_zero_is_shown(scan):
    def program():
        for gap in (1.0, 1.0, 1.0, 200.0):
            shares = leaf([0.0, gap]).softmax(1)  # <- rounds
            shares[torch.tensor([0]), 0].clone().log().backward()  # <- blame

    report = failure_of(program, scan=scan)
    assert (mark_at(report["blame"]), marks_of(report, "underflow")) == ("blame", ["rounds"])


@pytest.mark.parametrize(
    "zeros",
    [
        lambda: leaf(0.0, 1.0).masked_fill(torch.tensor([True, False]), -math.inf).softmax(0),
        lambda: leaf(0.0, 1.0).half(),
        lambda: leaf(0.0, 1.0).softmax(0) * torch.tensor([0, 1]),
        lambda: leaf(0.0, 1.0).exp().clone().index_fill_(0, torch.tensor(0), 0),
        lambda: leaf(0.0, 0.0).sigmoid().long() * leaf(1.0),
    ],
)
def test_an_exact_zero_is_no_underflow(zeros):
    report = failure_of(lambda: zeros().log().sum().backward())
    assert report["evidence"]["birth"]["underflow"] is None


def test_a_line_that_logged_an_earlier_step_has_cut_nothing():
    def program():
        loss = leaf(1.5).square()
        loss.backward()
        loss.detach().item()
        constant = torch.tensor(0.25)  # <- blame
        (2 * constant).backward()

    report = failure_of(program)
    assert mark_at(report["blame"]) == "blame" and "it is a constant" in report["message"]


def test_a_model_with_nothing_to_train(tmp_path):
    source = """
        import torch
        model = torch.nn.Linear(2, 1).requires_grad_(False)
        model(torch.ones(2)).backward()  # <- blame
    """
    report = run_watched(write_script(tmp_path, source))[1]
    assert "0 of 2 parameters require grad" in report["message"]
    assert mark_at(report["blame"]) == "blame"


def test_some_trainable_parameters_are_not_none():
    model = nn.Linear(2, 1)
    with pytest.raises(RuntimeError) as caught, torchblame.detect_anomaly(), torchblame.step(model):
        torch.ones(2).sum().backward()
    assert "0 of" not in report_of(caught.value)["message"]


def test_called_from_drops_wrappers_first():
    def wrapper(depth):
        return informs(depth)

    def informs(depth):
        return wrapper(depth - 1) if depth else leaf(0.0).log().backward()

    callers = said(informs, 5).partition("called from")[2].partition("\n  The")[0]
    assert callers.count("informs") >= 4 and "wrapper" not in callers


@pytest.mark.parametrize(
    "call",
    [
        lambda: nn.Linear(2, 2).load_state_dict(nn.Linear(3, 3).state_dict()),
        lambda: nn.Conv2d(1, 1, 1).to(torch.int64),
        lambda: nn.Linear(2, 2).weigth,
    ],
)
def test_a_layers_op_is_not_blamed_outside_its_forward(call):
    assert failure_of(call)["blame"]["op"] is None


def test_a_typo_gets_no_note_but_has_a_report(tmp_path):
    with pytest.raises(AttributeError) as caught, torchblame.detect_anomaly():
        [].lenght  # noqa: B018  # <- blame
    assert not hasattr(caught.value, "__notes__")
    assert mark_at(report_of(caught.value)["blame"]) == "blame"
    script = write_script(tmp_path, "import torch\nprint(lenght)")
    done, report = run_watched(script)
    assert done.stderr == python(script).stderr and report["blame"]["line"] == 2


def test_a_typo_in_a_step_gets_its_note():
    with pytest.raises(AttributeError) as caught, torchblame.step(index=3):
        [].lenght  # noqa: B018
    assert "(step 3)" in caught.value.__notes__[0]


def test_nothing_carries_over_between_tests(tmp_path):
    source = """
        import torch
        kept = []
        def test_first():
            kept.append(torch.zeros(1) / 0)
            torch.ones(1, requires_grad=True).backward()
        def test_second():
            torch.ones(2) @ torch.ones(3)
    """
    script = write_script(tmp_path, source, "test_two.py")
    output = python("-m", "pytest", "--torchblame", "-p", "no:cacheprovider", script, cwd=tmp_path)
    assert "from matmul" in output.stdout
    assert "still holds" not in output.stdout and "backward call" not in output.stdout


def test_an_optimizer_that_calls_its_parent_counts_once():
    class Own(torch.optim.SGD):
        def step(self):
            return super().step()

    def program():
        weight = leaf(1.0)
        torch.optim.SGD([weight])  # This gives the parent's `step` its hooks too.
        optimizer = Own([weight])
        for _ in range(3):
            weight.backward()
            optimizer.step()
        F.linear(torch.ones(2), weight)

    assert "after backward call 3, with 3 optimizer steps done" in said(program)
