"""Each piece of help works, and none asks for an edit that the reader cannot make."""

import io
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import alarms_of, failure_of, text_of, write_script
from support.remedies import REMEDIES, leaf

pytestmark = pytest.mark.filterwarnings("ignore")


def train(program, fix):
    program(fix).sum().backward()


def verify(program, says, remedies):
    report = failure_of(train, program, "")
    assert says in report["message"], text_of(report)
    for remedy in remedies:
        assert remedy in report["help"][0], text_of(report)
        assert alarms_of(train, program, remedy) == [], remedy


@pytest.mark.parametrize("name", REMEDIES)
def test_the_advice_removes_a_non_finite_value(name):
    verify(*REMEDIES[name])


def from_numpy(fix):
    x = torch.from_numpy(np.ones(2))
    return nn.Linear(2, 1)(x.float() if fix else x)


def left_behind(fix):
    model = nn.Linear(2, 2)
    if fix:
        model.register_buffer("basis", torch.eye(2))
    else:
        model.basis = torch.eye(2)
    return model.double()(torch.ones(2).double()) @ model.basis


def cached_in_inference(fix):
    with torch.no_grad() if "no_grad" in fix else torch.inference_mode():
        table = torch.ones(2)
    table = table.clone() if "clone" in fix else table
    return leaf(1.0, 2.0) * table


def squeezed_batch(fix):
    pooled = torch.ones(1, 2, 1)
    pooled = pooled.squeeze(2) if fix else pooled.squeeze()
    return torch.cat([pooled, leaf([1.0])], dim=-1)


def blended_labels(fix):
    labels = torch.tensor([[[0.0, 255.0]]])
    labels = F.interpolate(labels, size=1, mode="nearest" if fix else "linear")
    return F.cross_entropy(leaf([1.0, 2.0]), labels.long().view(1), ignore_index=255)


def reordered_state(fix):
    weights, file = [leaf(1.0, 2.0), leaf(1.0, 2.0, 3.0)], io.BytesIO()
    sum(each.sum() for each in weights).backward()
    first = torch.optim.Adam(weights)
    first.step()
    torch.save(first.state_dict(), file)
    resumed = torch.optim.Adam(weights if fix else weights[::-1])
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    resumed.step()
    return weights[0]


def scaled_step(dtype, clears):
    weight = leaf(1.0, dtype=dtype)
    optimizer, scaler = torch.optim.SGD([weight]), torch.amp.GradScaler("cpu", init_scale=2.0)
    scaler.scale(weight.sum()).backward()
    if clears:
        optimizer.zero_grad()
    scaler.step(optimizer)
    return weight


def half_weights(fix):
    return scaled_step(torch.float32 if fix else torch.float16, clears=False)


def cleared_too_soon(fix):
    return scaled_step(torch.float32, clears=not fix)


def rate_as_text(fix):
    weight = leaf(1.0)
    torch.optim.SGD([weight], lr=float("1e-3") if fix else "1e-3")
    return weight


def overrun_schedule(fix):
    weight = leaf(1.0)
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight])
    optimizer.param_groups[0]["lr"] = (1 - (10 if fix else 11) / 10) ** 0.9
    optimizer.step()
    return weight


def frozen(fix):
    return nn.Linear(2, 1).requires_grad_(bool(fix))(torch.ones(2))


def constant_loss(fix):
    return 0 * leaf(1.0).sum() if fix else torch.tensor(0.0)


def through_numpy(fix):
    x = leaf(1.0, 2.0) * 1.5
    return x.square() if fix else torch.from_numpy(np.square(x.detach().numpy()))


def in_place_relu(fix):
    return F.relu(leaf(1.0).exp(), inplace=not fix)


def clamped_parameter(fix):
    layer = nn.Linear(1, 1)
    loss = layer(leaf(1.0)) / (layer.bias.clone() if "clone" in fix else layer.bias)
    if "after" in fix:
        loss.backward()
        loss = leaf(1.0)
    with torch.no_grad():
        layer.bias.clamp_(0.01, 1.0)
    return loss


def stepped_between_losses(fix):
    layer, x = nn.Linear(1, 1), leaf(1.0)
    optimizer = torch.optim.SGD(layer.parameters())
    first, second = layer(x), layer(x)
    first.backward()
    if "before" in fix:
        second.backward()
    optimizer.step()
    return x if "before" in fix else layer(x) if fix else second


def kept_table(fix):
    weight = leaf(1.0)
    table = weight.sin()
    (table * weight).backward()
    return weight * (table.detach() if "detach" in fix else weight.sin() if fix else table)


def transposed_gradient(fix):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * (grad if fix else grad.t()))

    return Twice.apply(leaf([1.0, 2.0, 3.0], [4.0, 5.0, 6.0]))


@pytest.mark.parametrize(
    ("program", "remedies"),
    [
        (from_numpy, [".float()"]),
        (left_behind, ["register_buffer()"]),
        (cached_in_inference, ["torch.no_grad()", "clone()"]),
        (squeezed_batch, ["name the dimensions"]),
        (blended_labels, ['mode="nearest"']),
        (reordered_state, ["in the same order"]),
        (half_weights, ["in float32"]),
        (cleared_too_soon, ["zero_grad() does not come between"]),
        (rate_as_text, ["float()"]),
        (overrun_schedule, ["past its last step"]),
        (frozen, ["requires_grad"]),
        (constant_loss, ["0 * output.sum()"]),
        (through_numpy, ["with torch's ops"]),
        (in_place_relu, ["inplace=False"]),
        (clamped_parameter, ["after backward()", "a clone() of it"]),
        (stepped_between_losses, ["forward pass again", "every backward() before"]),
        (kept_table, ["compute it again", "detach() it"]),
        (transposed_gradient, ["that argument's shape"]),
    ],
)
def test_the_advice_removes_an_exception(program, remedies):
    verify(program, "", remedies)


def test_two_calls_of_one_step_can_be_joined_or_keep_their_graph():
    def program(fix):
        shared = leaf(1.0).sin()
        if "add" in fix:
            return shared.exp() + shared.cos()
        shared.exp().backward(retain_graph=bool(fix))
        return shared.cos()

    advice = failure_of(train, program, "")["help"][1]
    for remedy in ("add their losses", "retain_graph=True"):
        assert remedy in advice and alarms_of(train, program, remedy) == []


def test_a_norm_layer_is_reset_as_a_whole():
    layer = nn.BatchNorm1d(1)
    report = failure_of(lambda: layer(torch.tensor([[100.0], [1.0]]).exp()))
    assert "reset_running_stats()" in report["help"][-1]
    assert not layer.running_mean.isfinite().any()
    layer.reset_running_stats()
    assert alarms_of(lambda: layer.eval()(torch.ones(2, 1)).sum().backward()) == []


@pytest.mark.parametrize(
    ("name", "values", "arguments"),
    [
        ("log", [0.0], []),
        ("log", [-1.0], []),
        ("sqrt", [-1.0], []),
        ("rsqrt", [0.0], []),
        ("reciprocal", [0.0], []),
        ("exp", [100.0], []),
        ("pow", [-1.0], [0.5]),
        ("div", [1.0], [0.0]),
        ("div", [0.0], [0.0]),
        ("acos", [2.0], []),
    ],
)
def test_it_is_the_same_in_place(name, values, arguments):
    def program(method):
        getattr(leaf(*values).clone(), method)(*arguments).sum().backward()

    plain, in_place = (failure_of(program, method)["help"] for method in (name, name + "_"))
    assert plain == in_place != []


def test_it_never_edits_a_function_of_torchs():
    report = failure_of(lambda: F.poisson_nll_loss(leaf(-1.0), torch.ones(1), False).backward())
    assert "inside poisson_nll_loss" in report["message"]
    assert "clamp" not in report["help"][0] and "values that you give it" in report["help"][0]


def test_it_never_edits_a_library(tmp_path):
    folder = tmp_path / "site-packages" / "shelf"
    folder.mkdir(parents=True)
    share = runpy.run_path(str(write_script(folder, "def share(x):\n    return x / x.sum()")))
    report = failure_of(lambda: share["share"](leaf(0.0)).backward())
    assert report["help"] == [
        "this happens inside shelf, so look at the values that you give it, "
        "and at its eps if it has one"
    ]
    assert report["related"][0]["relation"] == "own_code"


@pytest.mark.parametrize("count", [None, torch.tensor(0)])
def test_labels_that_are_all_ignored_in_transformers(count):
    loss = pytest.importorskip("transformers.loss.loss_utils").ForCausalLMLoss

    def program(fix):
        labels = torch.tensor([[-100, 1 if fix else -100]])
        items = count if count is None else count + bool(fix)
        return loss(leaf([[1.0, 2.0]] * 2), labels, 2, num_items_in_batch=items)

    verify(program, "labels are all ignored", ["drop the samples"])
    assert "max(count" not in failure_of(train, program, "")["help"][0]
