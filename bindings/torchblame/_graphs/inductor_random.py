"""Draws the random numbers of Inductor's kernels for the CPU, which are not eager mode's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from torchblame._extension import C


def _numbers_like(like: Tensor, is_normal: bool) -> Tensor:
    seed = int(torch.randint(-(2**63), 2**63 - 1, [1], device="cpu"))  # Each op has the next one.
    numbers: Tensor = C.inductor_numbers(seed, like.numel(), is_normal)
    order = sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True)
    in_memory = numbers.view([like.size(axis) for axis in order])
    return in_memory.permute([order.index(axis) for axis in range(like.dim())]).to(like.dtype)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not training or p in (0, 1) or not input.is_cpu:
        return functional.dropout(input, p, training, inplace)
    is_kept = _numbers_like(torch.empty_like(input, dtype=torch.float32), False) > p
    result = is_kept * input * (1.0 / (1.0 - p))
    return input.copy_(result) if inplace else result


def _drawn(
    eager: Callable[..., Tensor],
    empty: Callable[..., Tensor],
    is_normal: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    like = None if "generator" in kwargs else empty(*args, **kwargs)
    if like is None or not like.is_cpu or like.is_complex():
        return eager(*args, **kwargs)
    return _numbers_like(like, is_normal)


SUBSTITUTES: dict[object, Callable[..., Tensor]] = {
    functional.dropout: _dropout,
    torch.rand: functools.partial(_drawn, torch.rand, torch.empty, False),
    torch.randn: functools.partial(_drawn, torch.randn, torch.empty, True),
    torch.rand_like: functools.partial(_drawn, torch.rand_like, torch.empty_like, False),
    torch.randn_like: functools.partial(_drawn, torch.randn_like, torch.empty_like, True),
}
