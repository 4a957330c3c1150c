"""A scan that is skipped because of the operands' bounds never hides a non-finite value."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

import torchblame
from support import failure_of, mark_at
from torchblame._extension import C

SIZE = 128  # A square of this size is large enough for a bound in every dtype.
aten = torch.ops.aten


def wider(x):
    return torch.empty(SIZE, SIZE, dtype=torch.float64)


# Each takes two tensors and a number, and makes one op's result from them.
OPS = {
    "abs": lambda x, y, n: x.abs(),
    "neg": lambda x, y, n: -x,
    "add": lambda x, y, n: torch.add(x, y, alpha=n),
    "add a number": lambda x, y, n: x + n,
    "add in place": lambda x, y, n: x.add_(y),
    "add to a row": lambda x, y, n: (x[3].add_(y[0]), x)[1],
    "add out": lambda x, y, n: torch.add(x, y, out=wider(x)),
    "sub": lambda x, y, n: x - y,
    "rsub": lambda x, y, n: torch.rsub(x, n),
    "mul": lambda x, y, n: x * y,
    "mul a number": lambda x, y, n: x * n,
    "mul out": lambda x, y, n: torch.mul(x, y, out=wider(x)),
    "mul integers": lambda x, y, n: x * torch.tensor([70000]),
    "addcmul": lambda x, y, n: torch.addcmul(x, y, y, value=n),
    "lerp": lambda x, y, n: torch.lerp(x, y.type_as(x), n),
    "div": lambda x, y, n: x / y,
    "div a number": lambda x, y, n: x / n,
    "div into a number": lambda x, y, n: torch.div(n, x),
    "pow": lambda x, y, n: x ** abs(int(n) % 5),
    "pow of any number": lambda x, y, n: x**n,
    "sin": lambda x, y, n: x.sin(),
    "cos": lambda x, y, n: x.cos(),
    "tanh": lambda x, y, n: x.tanh(),
    "sigmoid": lambda x, y, n: x.sigmoid(),
    "relu": lambda x, y, n: x.relu(),
    "silu": lambda x, y, n: F.silu(x),
    "gelu": lambda x, y, n: F.gelu(x, approximate="tanh"),
    "softmax": lambda x, y, n: x.softmax(0),
    "safe_softmax": lambda x, y, n: aten._safe_softmax(x, 0),
    "gelu_backward": lambda x, y, n: aten.gelu_backward(x, y.type_as(x), approximate="tanh"),
    "silu_backward": lambda x, y, n: aten.silu_backward(x, y.type_as(x)),
    "tanh_backward": lambda x, y, n: aten.tanh_backward(x, y.type_as(x)),
    "sigmoid_backward": lambda x, y, n: aten.sigmoid_backward(x, y.type_as(x)),
    "threshold_backward": lambda x, y, n: aten.threshold_backward(x, y.type_as(x), 0),
    "sum": lambda x, y, n: x.expand(40, SIZE, SIZE).sum(0),
    "mm": lambda x, y, n: x @ y.type_as(x),
    "addmm": lambda x, y, n: torch.addmm(x, x, y.type_as(x), beta=n),
    "bmm": lambda x, y, n: torch.bmm(x[None], y.type_as(x)[None])[0],
    "baddbmm": lambda x, y, n: torch.baddbmm(x[None], x[None], x[None], alpha=n)[0],
    "convolution": lambda x, y, n: F.conv1d(x, y.type_as(x)[:, :, None]),
    "cast": lambda x, y, n: x.half(),
    "copy": lambda x, y, n: x.copy_(y),
    "copy integers": lambda x, y, n: x.copy_(torch.tensor([70000])),
    "clone": lambda x, y, n: x.clone(),
    "cat": lambda x, y, n: torch.cat([x[1:], y[:1]]),
    "cat integers": lambda x, y, n: torch.cat([x[1:], torch.full((1, SIZE), 70000)]),
    "stack": lambda x, y, n: torch.stack([x, y])[1],
    "where": lambda x, y, n: torch.where(x > y, x, y),
    "masked_fill": lambda x, y, n: x.masked_fill(x > 0, y[0, 0]),
    "pad": lambda x, y, n: F.pad(x[1:], (0, 0, 0, 1), value=n),
    "fill": lambda x, y, n: x.fill_(n),
    "fill from a tensor": lambda x, y, n: x.fill_(y[0, 0]),
    "zero": lambda x, y, n: x.zero_(),
    "index_add": lambda x, y, n: x.index_add_(0, torch.tensor([1, 1]), y.type_as(x)[:2]),
    "sqrt": lambda x, y, n: x.sqrt(),
    "sqrt of a square": lambda x, y, n: (x * x).sqrt(),
    "addcdiv": lambda x, y, n: torch.addcdiv(x, y, y, value=n),
}
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIZES = [0, 1e-7, 1e-3, 1, 15, 250, 4000, 6e4, 1e9, 1e12, 1e19, 1e37, 3e38]
starts = st.tuples(st.sampled_from(DTYPES), st.sampled_from(SIZES), st.booleans())
numbers = st.sampled_from([0, 1e-5, 0.01, -0.5, 1, 2, -3, 40, 7e4, 1e20])
steps = st.lists(st.tuples(st.sampled_from(list(OPS)), numbers), min_size=1, max_size=6)


def start(dtype, size, has_both_signs):
    values = torch.linspace(-1 if has_both_signs else 0.5, 1, SIZE * SIZE, dtype=torch.float64)
    return (values * min(size, torch.finfo(dtype).max)).to(dtype).view(SIZE, SIZE).clone()


@settings(derandomize=True, max_examples=1500, deadline=None, database=None)
@given(starts, starts, steps)
@example((torch.float16, 1, True), (torch.float16, 1, True), [("cat integers", 1)])
@example((torch.float16, 4000, True), (torch.float16, 4000, True), [("mul out", 1)])
def test_each_bad_value_has_been_seen_by_the_op_that_made_it(first, second, program):
    reports = []
    with torchblame.detect_anomaly(on_anomaly=reports.append):
        x, y = start(*first), start(*second)
        for name, number in program:
            try:
                result = OPS[name](x, y, number)
            except RuntimeError:  # The number does not fit the dtype.
                continue
            x, y = result, y if result is x else x
            if C.non_finite_kinds(x):
                torchblame.check_finite(x)
                assert reports[-1].to_dict()["evidence"]["birth"]["way"] != "outside", name
                break


@pytest.mark.parametrize(("size", "is_scanned"), [(8, True), (SIZE, False)])
def test_a_large_result_with_a_bound_is_really_not_scanned(size, is_scanned):
    def program():
        x = torch.rand(size, size) + 1
        # No op sees this write, so a skipped scan shows in which line is the first to find it.
        ctypes.c_float.from_address(x.data_ptr() + 40).value = float("nan")
        doubled = x * 2  # <- scanned
        torchblame.check_finite(doubled)  # <- skipped

    assert mark_at(failure_of(program)["blame"]) == ("scanned" if is_scanned else "skipped")
