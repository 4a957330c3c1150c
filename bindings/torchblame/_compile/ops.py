"""The ops that carry checks and callbacks through compiled and exported graphs."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from torchblame._compile import callbacks
from torchblame._compile.site import native_site
from torchblame._extension import C
from torchblame._util.uncompiled import uncompiled

_library = torch.library.Library("torchblame", "DEF")


def _op(
    arguments: str, is_ordered: bool = True, tags: Sequence[torch.Tag] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Defines an op that returns nothing, and yet is neither removed nor moved."""

    def define(kernel: Callable[..., None]) -> Any:
        name = kernel.__name__
        _library.define(f"{name}({arguments}) -> ()", tags=tags)
        _library.impl(name, uncompiled(kernel), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"torchblame::{name}", lambda *_: None, lib=_library)
        if is_ordered:
            _library._register_effectful_op(f"torchblame::{name}", EffectType.ORDERED)
        return torch.fx.node.has_side_effect(getattr(torch.ops.torchblame, name).default)

    return define


@functools.lru_cache(maxsize=1024)
def native_predicate(definition: str) -> C.Predicate:
    source, defaults = json.loads(definition)
    return C.Predicate(source, [tuple(each) for each in defaults])


@_op("Tensor condition, str message, int on_fail, str site")
def check(condition: Tensor, message: str, on_fail: int, site: str) -> None:
    C.check(condition, message, on_fail, native_site(site))


@_op("Tensor tensor, str site")
def check_finite(tensor: Tensor, site: str) -> None:
    C.check_finite(tensor, native_site(site))


@_op(
    "Tensor[] tensors, str definition, str names, SymInt[] integers, float[] reals, "
    "str message, int on_fail, str site"
)
def predicate(
    tensors: Sequence[Tensor],
    definition: str,
    names: str,
    integers: Sequence[int],
    reals: Sequence[float],
    message: str,
    on_fail: int,
    site: str,
) -> None:
    next_integer, next_real = iter(integers).__next__, iter(reals).__next__
    take: dict[str, Callable[[], float]] = {
        "float": next_real,
        "int": next_integer,
        "bool": lambda: bool(next_integer()),
    }
    typed_names = (each.split(":") for each in names.split())
    keywords = [(name, take[kind]()) for kind, name in typed_names]
    native_predicate(definition)(tensors, keywords, message, on_fail, native_site(site))


# A CUDA graph would not call it again.
@_op(
    "str key, Tensor[] tensors, SymInt[] integers, float[] reals, str site",
    tags=[torch.Tag.cudagraph_unsafe],
)
def callback(
    key: str, tensors: Sequence[Tensor], integers: Sequence[int], reals: Sequence[float], site: str
) -> None:
    # Compiled code reuses its buffers, and the callback may keep what it is given.
    copies = [tensor.detach().clone() for tensor in tensors]
    callbacks.call_registered(key, copies, integers, reals, json.loads(site))


_RANGE = "SymInt value, int? low, int? high, str subject, str message, str site"


def _check_range(
    value: int, low: int | None, high: int | None, subject: str, message: str, site: str
) -> None:
    if (low is None or low <= value) and (high is None or value <= high):
        return
    outside = {"subject": subject, "value": value, "low": low, "high": high}
    C.fail_range_check(outside, message, native_site(site))


@_op(_RANGE)
def check_range(*arguments: Any) -> None:
    _check_range(*arguments)


@_op(_RANGE, is_ordered=False)  # torch.cond refuses ordered ops in its branches.
def check_range_in_subgraph(*arguments: Any) -> None:
    _check_range(*arguments)
