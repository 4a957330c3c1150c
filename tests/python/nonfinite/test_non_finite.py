"""Who is blamed for a NaN or an Inf."""

import math
import threading

import numpy as np
import pytest
import torch
from torch import nn

import torchblame
from support import alarms_of, failure_of, mark_at, related_marks, text_of
from support.faults import FAULTS, HEALTHY
from torchblame import AnomalyError

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def blamed(program, *args):
    return mark_at(failure_of(program, *args, raises=AnomalyError)["blame"])


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name):
    report = failure_of(FAULTS[name].program, "cpu", raises=AnomalyError)
    FAULTS[name].verify(report, text_of(report))
    assert FAULTS[name].says in text_of(report)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy(name):
    assert alarms_of(HEALTHY[name], "cpu") == []


def test_across_threads_inference_mode_and_autocast():
    def produce(box):
        with torch.inference_mode(), torch.autocast("cpu", dtype=torch.float16):
            box.append(torch.full((2, 2), 300.0) @ torch.full((2, 2), 300.0))  # <- blame

    def program():
        box = []
        thread = threading.Thread(target=produce, args=(box,))
        thread.start()
        thread.join()
        torchblame.check_finite(box[0].float() * 0)

    assert blamed(program) == "blame"


@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}, {}])
def test_optimizer_that_overflows_one_parameter_of_many(options):
    def program():
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        model(torch.ones(1)).sum().backward()
        model[1].bias.grad.fill_(1e30)
        torch.optim.SGD(model.parameters(), lr=1e10, **options).step()  # <- blame

    report = failure_of(program, raises=AnomalyError)
    assert (mark_at(report["blame"]), report["blame"]["phase"]) == ("blame", "optimizer")
    assert report["message"].startswith("the parameter 1.bias is -inf")


def test_a_nan_keeps_its_origin_as_a_python_number():
    def program():
        spread = torch.ones(1).std()  # <- blame
        torchblame.check_finite(torch.ones(2) / spread.item())

    assert blamed(program) == "blame"


def test_a_missing_label_does_not_hide_a_new_nan_in_the_same_op():
    def program():
        labels = torch.tensor([math.nan, -1.0, 1.0]) * 2
        logs = labels.log()  # <- blame
        torchblame.check_finite(logs[~labels.isnan()])

    assert blamed(program) == "blame"


def test_a_nan_that_where_leaves_out_is_not_blamed_for_one_that_it_picks():
    def program():
        counts = torch.tensor([2.0, 0.0, 1.0])
        means = counts / counts
        fallback = (counts - 3).sqrt()  # <- blame
        torchblame.check_finite(torch.where(counts > 0, means, fallback))

    assert blamed(program) == "blame"


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_function_that_computes_outside_torch(where):
    def spoil(tensor, here):
        return torch.from_numpy(tensor.detach().numpy() * (np.nan if here == where else 1))

    class Outside(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: spoil(x, "forward"))
        backward = staticmethod(lambda ctx, grad: spoil(grad, "backward"))

    def program():
        hidden = torch.ones(2, requires_grad=True) * 2
        hidden = Outside.apply(hidden)  # <- blame
        (hidden * 3).sum().backward()

    assert blamed(program) == "blame"


def test_custom_ops_defined_late_and_defined_again():
    def program():
        for schema, arguments in (
            ("(Tensor x)", ()),
            ("(Tensor x, int n, Tensor y)", (1, torch.ones(1))),
        ):
            with torch.library._scoped_library("late", "FRAGMENT") as library:
                library.define(f"spoil{schema} -> Tensor")
                library.impl("spoil", lambda x, *_: torch.from_numpy(x.numpy() * np.inf), "CPU")
                result = torch.ops.late.spoil(torch.ones(2) + 1, *arguments)  # <- blame
        torchblame.check_finite(result + 1)

    report = failure_of(program, raises=AnomalyError)
    assert (mark_at(report["blame"]), report["blame"]["op"]) == ("blame", "late::spoil")


@pytest.mark.parametrize("holder", ["parameter 0.weight", "batch['x']"])
def test_a_value_from_outside_is_named(holder):
    def program():
        model, batch = nn.Sequential(nn.Linear(2, 2)), {"x": torch.ones(3, 2)}
        (batch["x"] if "batch" in holder else model[0].weight).detach().numpy()[1, 0] = np.nan
        with torchblame.step(model, batch=batch):
            output = model(batch["x"])  # <- blame
            output.sum().backward()

    report = failure_of(program, raises=AnomalyError)
    assert mark_at(report["blame"]) == "blame" and holder in report["message"]


def test_large_results_that_are_bounded_and_not_scanned_still_overflow_at_the_right_line():
    def program(dtype):
        x = torch.full((256, 256), 2.0, dtype=dtype).clone()
        while x.float().max() * 4 < torch.finfo(dtype).max:
            x = (x + x).relu().clone()
        harmless = x / 2
        grown = harmless * 16  # <- blame
        torchblame.check_finite(grown.neg().clone() + 1)

    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        assert blamed(program, dtype) == "blame"


def test_a_large_buffer_that_numpy_refills_is_read_again():
    def program():
        buffer = torch.rand(256, 256) + 1
        buffer.numpy()[3, 4] = np.inf
        doubled = buffer * 2  # <- blame
        torchblame.check_finite(doubled.tanh() + doubled)

    assert blamed(program) == "blame"


def test_divergence_is_told_from_a_sudden_fault():
    def train(rate, spoil_at):
        w = torch.ones(1, requires_grad=True)
        for step in range(200):
            loss = (w * w).sum() / (step != spoil_at)
            (w.grad,) = [None]
            loss.backward()
            w.data -= rate * w.grad

    diverging, sudden = (text_of(failure_of(train, *args)) for args in ((3, -1), (0.01, 9)))
    assert "diverging" in diverging and "look at what updates the weights" in diverging
    assert "sudden" in sudden and "diverging" not in sudden and "▁×" in sudden


def test_no_help_where_the_operands_prove_no_cause():
    report = failure_of(lambda: torchblame.check_finite(torch.tensor([-1.0]).digamma()))
    assert report["blame"]["op"] == "aten::digamma" and report["help"] == []


def test_a_node_from_before_the_scope_says_so():
    root = torch.zeros(1, requires_grad=True).sqrt().sum()

    def program():
        root.backward()  # <- also

    report = failure_of(program, raises=AnomalyError)
    assert report["blame"]["line"] is None and related_marks(report) == {"also"}
    assert "no forward information" in text_of(report)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.nested_tensor([x]),
        lambda x: torch.nested.nested_tensor([x], layout=torch.jagged),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
def test_check_finite_reads_every_layout_even_outside_a_scope(convert):
    torchblame.check_finite(convert(torch.eye(2)))
    with pytest.raises(AnomalyError, match="the checked tensor is -inf"):
        torchblame.check_finite(convert(torch.eye(2).log()))


@pytest.mark.parametrize("name", ["resize_image", "fill_empty_bins", "softmax"])
def test_a_custom_op_is_blamed_on_its_call_whatever_its_name(name):
    def program(library):
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, lambda x: torch.from_numpy(x.numpy() * np.nan), "CPU")
        image = getattr(torch.ops.images, name)(torch.ones(2) + 1)  # <- blame
        torchblame.check_finite(image + 1)

    with torch.library._scoped_library("images", "FRAGMENT") as library:
        assert blamed(program, library) == "blame"


def test_a_tensor_that_took_over_the_address_of_a_bad_one_is_not_named():
    def program():
        hidden = torch.ones(3) + torch.tensor([1.0, math.nan, 2.0])
        torch.ones(1, requires_grad=True).sum().backward()  # The marks of freed storages go here.
        model = nn.Module()
        for index in range(200):
            model.register_buffer(f"innocent{index}", torch.zeros(3))
        torchblame.check_finite(hidden)

    for _ in range(10):
        assert failure_of(program)["message"].endswith("a NaN that arrived from outside")
