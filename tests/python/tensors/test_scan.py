"""The scan, on real tensors of every format and layout."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchblame._extension import C

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")

FLOATS = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
    *(getattr(torch, name) for name in sorted(dir(torch)) if name.startswith("float8_")),
]


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.data(), st.sampled_from(FLOATS), st.lists(st.integers(1, 40), max_size=3))
def test_scan_agrees_with_isfinite(data, dtype, shape):
    strides = [data.draw(st.integers(0, 45)) for _ in shape]
    if data.draw(st.booleans()):
        strides = torch.empty(shape).stride()
    offset = data.draw(st.integers(0, 9))
    length = (
        offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    )
    real = torch.ones(length * (2 if dtype.is_complex else 1))
    for value in data.draw(st.lists(st.sampled_from([math.nan, math.inf, -math.inf]), max_size=3)):
        real[data.draw(st.integers(0, len(real) - 1))] = value
    flat = real.to(dtype.to_real()).view(dtype) if dtype.is_complex else real.to(dtype)
    view = flat.as_strided(shape, strides, offset)
    values = (torch.view_as_real(view) if dtype.is_complex else view).float()
    expected = values.isnan().any() + 2 * values.isposinf().any() + 4 * values.isneginf().any()
    assert C.non_finite_kinds(view) == expected


def test_scan_on_several_threads():
    torch.set_num_threads(2)
    values = torch.ones(1 << 20)
    assert C.non_finite_kinds(values) == 0
    values[0], values[-1] = -math.inf, math.nan
    assert C.non_finite_kinds(values) == 5
