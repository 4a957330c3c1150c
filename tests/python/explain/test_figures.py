"""Each shape, range, count and moment in a report is that of the thing that it is given for."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from support import failure_of, text_of
from support.remedies import leaf

pytestmark = pytest.mark.filterwarnings("ignore")


def said_of_loss(compute):
    return text_of(failure_of(lambda: compute().abs().sum().backward()))


@pytest.mark.parametrize(
    ("view", "says"),
    [
        (torch.t, "parameter weight, transposed: float32[3, 2]"),
        (lambda weight: weight, "parameter weight: float32[2, 3]"),
    ],
)
def test_an_overwritten_view_is_not_taken_for_its_parameter(view, says):
    layer = nn.Linear(3, 2)

    def program():
        loss = layer(torch.ones(3)).sum() + (view(layer.weight) * leaf(1.0)).sum()
        with torch.no_grad():
            layer.weight.zero_()
        return loss

    assert says in said_of_loss(program)


def test_a_weight_under_autocast_is_called_transposed():
    def program():
        layer = nn.Linear(3, 2)
        nn.init.ones_(layer.weight)
        with torch.autocast("cpu", torch.float16):
            return layer(torch.full((4, 3), 30000.0))

    assert "weight (transposed): float16[3, 2]" in said_of_loss(program)


@pytest.mark.parametrize(
    ("loss", "says"),
    [(F.cross_entropy, "input (after log_softmax): float32"), (F.nll_loss, "input: float32")],
)
def test_log_probabilities_are_not_taken_for_the_logits(loss, says):
    assert says in said_of_loss(lambda: loss(leaf([1.0, 2.0]) * 2, torch.tensor([-100])))


def test_a_count_from_inside_a_function_says_so():
    inner = said_of_loss(lambda: torch.corrcoef(leaf([1.0, 1.0], [1.0, 2.0])))
    assert "on the way to its result, 2 of 4 values" in inner
    plain = said_of_loss(lambda: leaf(0.0, 1.0).log())
    assert "on the way" not in plain


@pytest.mark.parametrize(
    ("values", "says"),
    [
        ([[1.0, 0.0], [1.0, 0.0]], "all in column 1"),
        ([[1.0, 0.0], [0.0, 1.0]], "in every row"),
        ([[0.0], [0.0]], "in every row"),
        ([[1.0, 1.0], [1.0, 0.0]], "all in row 1"),
        ([[[0.0, 1.0]], [[0.0, 1.0]]], "all at index 0 of the last dimension"),
    ],
)
def test_one_bad_feature_is_told_from_bad_samples(values, says):
    assert says in said_of_loss(lambda: leaf(*values).log())


def test_the_range_of_complex_values_is_of_their_magnitudes():
    text = said_of_loss(lambda: torch.tensor([3 + 4j, 0]) / leaf(1.0, 0.0))
    assert "complex64[2] cpu, all finite, of magnitude 0 .. 5" in text


@pytest.mark.parametrize(
    ("losses", "says"),
    [
        ([12, 11, 10, 4, 300, 1e5, 1e9], "rose from 4 to 1e+09 in 3 steps"),
        ([-1, 10, 1000], "rose from -1 to 1000 in 2 steps"),
        ([1, -10, -1000], "fell from 1 to -1000 in 2 steps"),
    ],
)
def test_a_trend_quotes_losses_that_the_run_has_had(losses, says):
    def program():
        for loss in [*losses, float("nan")]:
            leaf(float(loss)).sum().backward()

    assert failure_of(program)["trend"] == says


@pytest.mark.parametrize(("clips", "says"), [(True, "was +inf"), (False, "is +inf")])
def test_a_gradient_that_was_clipped_since_is_spoken_of_in_the_past(clips, says):
    def program():
        weight = leaf(0.0, 1.0)
        weight.sqrt().sum().backward()
        if clips:
            nn.utils.clip_grad_norm_([weight], 1.0)
        torch.optim.SGD([weight]).step()

    assert says in failure_of(program, max_skips="auto")["message"]


@pytest.mark.parametrize("max_skips", ["auto", 0])
def test_an_alarm_that_was_held_to_the_end_says_so(max_skips):
    report = failure_of(lambda: leaf(0.0).log().backward(), max_skips=max_skips)
    assert ("raised only now" in text_of(report)) == (max_skips == "auto")


class Shares(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.zeros(1) / (3 - index)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_birth_in_a_worker_has_no_moment(workers):
    def program():
        for batch in DataLoader(Shares(), num_workers=workers):
            (batch * leaf(1.0)).sum().backward()

    assert ("Born after backward call 3" in text_of(failure_of(program))) == (workers == 0)


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
@pytest.mark.parametrize(
    ("call", "said"), [("backward", "in backward call 3"), ("grad", "after backward call 2")]
)
def test_a_call_of_grad_is_none_of_the_counted_calls(call, said, scan):
    def program(spoil):
        for _ in range(2):
            leaf(1.0).sum().backward()
        x = leaf(0.0)
        loss = spoil(x).sum()
        loss.backward() if call == "backward" else torch.autograd.grad(loss, x)

    def with_bad_hook(x):
        doubled = 2 * x
        doubled.register_hook(lambda gradient: gradient.view(7))
        return doubled

    assert f"Born {said}" in text_of(failure_of(lambda: program(torch.sqrt), scan=scan))
    assert f"Raised {said}" in text_of(failure_of(lambda: program(with_bad_hook), scan=scan))
