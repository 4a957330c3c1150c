"""Exceptions from nodes, and autograd's three classic errors."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchblame
from support import failure_of, mark_at, related_marks


def leaf():
    return torch.ones(2, 2, requires_grad=True)


def summary(report):
    return report["kind"], mark_at(report["blame"]), related_marks(report) - {""}


class Mine(Exception):
    def __init__(self, a, *, b):
        super().__init__(a + b)


def test_a_builtin_node_names_its_forward_line_inside_the_exception(recwarn):
    with torchblame.detect_anomaly(check_nan=False):
        buckets = leaf() // 2  # <- blame
        with pytest.raises(RuntimeError, match="floor_divide") as caught:
            buckets.sum().backward()  # <- call
    assert summary(torchblame.report_of(caught.value).to_dict()) == (
        "backward_error",
        "blame",
        {"call"},
    )
    assert ["leaf() // 2" in note for note in caught.value.__notes__] == [True]
    assert not recwarn


def test_a_function_keeps_its_exception_and_shows_both_lines():
    error = Mine(1, b=2)

    class Failing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, grad):
            raise error  # <- blame

    with pytest.raises(Mine) as caught, torchblame.detect_anomaly():
        result = Failing.apply(leaf())  # <- forward
        result.sum().backward()  # <- call
    assert caught.value is error and error.args == (3,) and len(error.__notes__) == 1
    assert summary(torchblame.report_of(error).to_dict()) == (
        "backward_error",
        "blame",
        {"forward", "call"},
    )


def test_double_backward_shows_the_parent():
    def program():
        x = leaf()
        waves = x.sin()  # <- parent
        (slope,) = torch.autograd.grad(waves.sum(), x, create_graph=True)  # <- blame
        slope.grad_fn.register_prehook(int)  # Fails, with no line of Python.
        slope.sum().backward()  # <- call

    assert summary(failure_of(program)) == ("backward_error", "blame", {"parent", "call"})


def test_a_node_from_before_the_scope_says_how_to_get_its_line():
    report = failure_of((leaf() // 2).sum().backward)
    assert report["blame"]["line"] is None
    assert "no forward information" in report["notes"][0] and "detect_anomaly" in report["help"][0]


def test_fake_tensor_errors_keep_their_type():
    from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

    with torchblame.detect_anomaly(), FakeTensorMode():
        doubled = leaf() * 2
        doubled.register_hook(lambda grad: grad * grad.sum().item())
        with pytest.raises(DataDependentOutputException):
            doubled.sum().backward()


def write_through_a_view():
    other = leaf() * 2
    gate = leaf().sigmoid()  # <- saved
    other.add_(1)
    gate.data.mul_(1)
    gate[0].zero_()  # <- blame
    gate.mul_(2)
    (gate + other).sum().backward()


def write_after_an_in_place_save():
    hidden = leaf() * 2
    hidden[0].relu_()  # <- saved
    hidden += 1  # <- blame
    hidden.sum().backward()


def write_that_only_reshapes():
    hidden = leaf().tanh()  # <- saved
    hidden.unsqueeze_(0)  # <- blame
    hidden.sum().backward()


def write_by_an_optimizer(**options):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    loss = model(leaf()).sum()  # <- saved
    loss.backward(retain_graph=True)
    torch.optim.AdamW(model.parameters(), **options).step()  # <- blame
    loss.backward()


def write_by_a_foreach_optimizer():
    write_by_an_optimizer(foreach=True)


def write_to_what_a_function_saved():
    class Saving(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, y: ctx.save_for_backward(y) or x * y)
        backward = staticmethod(lambda ctx, grad: (grad * ctx.saved_tensors[0], None))

    scale, twin = torch.ones(2, 2), torch.ones(2, 2)
    result = Saving.apply(leaf(), scale) + twin  # <- saved
    twin[:].add_(1)
    scale.add_(1)  # <- blame
    result.sum().backward()


@pytest.mark.parametrize(
    "program", [value for name, value in globals().items() if name.startswith("write_")]
)
def test_inplace_blames_the_write_and_no_neighbour(program):
    assert summary(failure_of(program)) == ("inplace", "blame", {"saved"})


def test_inplace_without_watched_ops_shows_the_save_and_guesses_nothing():
    report = failure_of(write_through_a_view, check_nan=False)
    assert summary(report) == ("inplace", "", {"saved"}) and report["blame"]["line"] is None


def test_freed_graph_names_the_call_that_freed_this_node():
    def program():
        x, y = leaf(), leaf()
        shared = x.tanh()  # <- blame
        loss = (shared + y.exp()).sum()
        loss.backward(retain_graph=True)
        torch.autograd.grad(loss, y)
        shared.mean().backward()  # <- freed
        shared.sum().backward()  # <- call

    assert summary(failure_of(program)) == ("freed_graph", "blame", {"freed", "call"})


def cut_by_detach(layer):
    hidden = layer(torch.ones(2))
    cut = hidden.detach()  # <- blame
    hidden.detach().mean()
    return cut[:1].tanh()


def cut_beside_a_target(layer):
    with torch.no_grad():
        advantage = layer(torch.zeros(2))
    cut = layer(torch.ones(2)).detach()  # <- blame
    return -advantage * cut


def cut_by_numpy(layer):
    scores = layer(torch.ones(2)).detach().numpy()  # <- blame
    return torch.tensor(scores**2) + 1


def cut_by_no_grad(layer):
    with torch.no_grad():
        target = layer(torch.zeros(2))
        prediction = layer(torch.ones(2))  # <- blame
    return nn.functional.mse_loss(prediction[:1], target[:1])


def cut_by_checkpoint(layer):
    return checkpoint(layer, torch.ones(2), use_reentrant=True)  # <- blame


def cut_by_argmax(layer):
    choice = layer(torch.ones(2)).argmax()  # <- blame
    return (choice == 1).float()


def cut_by_item(layer):
    value = layer(torch.ones(2)).sum().item()  # <- blame
    return torch.tensor(value) * 2


def cut_by_data(layer):
    hidden = layer(torch.ones(2))
    return hidden.data * 2  # <- blame


def cut_long_before_the_loss(layer):
    hidden = layer(torch.ones(2)).detach()  # <- blame
    for _ in range(2000):
        hidden = hidden.tanh()
    return hidden


def cut_that_outlives_the_log(layer):
    hidden = layer(torch.ones(2)).detach()  # <- blame
    for _ in range(10_000):
        torch.ones(1)
    return hidden * 2


def cut_on_another_thread(layer):
    def features():
        return layer(torch.ones(2)).detach()  # <- blame

    with ThreadPoolExecutor() as pool:
        return pool.submit(features).result() * 2


def cut_by_no_grad_around_a_view_of_a_weight(layer):
    with torch.no_grad():
        turned = layer.weight.t()
        return torch.ones(1, 2) @ turned  # <- blame


def cut_before_rows_are_split(layer):
    rows = layer(torch.ones(3, 2)).detach()  # <- blame
    return rows.unbind()[2] * 2


def cut_after_a_conjugate(layer):
    spectrum = torch.fft.fft(layer(torch.ones(2)))
    power = (spectrum.conj() @ spectrum).detach()  # <- blame
    return power.abs()


def cut_by_grad(layer):
    (slope,) = torch.autograd.grad(layer(torch.ones(2)).sum(), layer.weight)  # <- blame
    return slope.square()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "cut", [value for name, value in globals().items() if name.startswith("cut_")]
)
def test_no_graph_blames_the_cut(cut):
    def program():
        cut(nn.Linear(2, 2)).sum().backward()  # <- call

    kind, blame, related = summary(failure_of(program))
    assert (kind, blame) == ("no_graph", "blame") and "call" in related


@pytest.mark.skipif("ASAN_OPTIONS" in os.environ, reason="the sanitizer uses no address again")
def test_no_graph_does_not_blame_a_dead_tensor_that_had_the_same_address():
    def program():
        layer = nn.Linear(2, 2)
        dead = [layer(torch.ones(2)).detach() for _ in range(300)]
        scores = layer(torch.ones(2))
        addresses = {each._cdata for each in dead}
        dead.clear()
        choice = scores.argmax()  # <- blame
        kept = []
        for _ in range(150):
            kept.append(choice := choice * 2 + torch.zeros(()))
        assert addresses & {each._cdata for each in kept}
        choice.backward()

    assert summary(failure_of(program))[:2] == ("no_graph", "blame")


def test_no_graph_says_when_nothing_was_trainable():
    def program():
        layer = nn.Linear(2, 2)
        layer(torch.ones(2)).detach().sum()
        layer.requires_grad_(False)(torch.ones(2)).sum().backward()  # <- blame

    report = failure_of(program)
    assert report["evidence"]["cuts"] == [] and mark_at(report["blame"]) == "blame"
    assert report["blame"]["label"] == "nothing that this is computed from requires grad"
