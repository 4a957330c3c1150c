"""Kernels that write memory without any op. Only a card can run them."""

import torch
import triton
import triton.language as tl


@triton.jit
def _reverse(table, size: tl.constexpr):
    places = tl.arange(0, size)
    tl.store(table + places, size - 1 - places)


def reversed_indices(size):
    table = torch.full((size,), -1, device="cuda")
    _reverse[(1,)](table, size)
    return table
