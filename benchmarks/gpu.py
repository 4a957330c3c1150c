"""Costs on a CUDA card. Targets: check within 1.5 of _assert_async, watching within 1.15."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from measure import Timer, median_ratio, seconds
from torch import nn

import torchblame


def host_time(work: Callable[[], object]) -> Timer:
    def timer() -> float:
        torch.cuda.synchronize()
        return seconds(work, 200)

    return timer


def gpt2_small_step() -> Callable[[], None]:
    layer = nn.TransformerEncoderLayer(
        768, 12, 3072, activation="gelu", batch_first=True, norm_first=True
    )
    embed, blocks = nn.Embedding(50257, 768).cuda(), nn.TransformerEncoder(layer, 12).cuda()
    optimizer = torch.optim.AdamW([*embed.parameters(), *blocks.parameters()], lr=1e-5)
    ids = torch.randint(50257, (8, 1024), device="cuda")
    mask = nn.Transformer.generate_square_subsequent_mask(1024, device=ids.device)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            logits = blocks(embed(ids), mask, is_causal=True) @ embed.weight.T
            loss = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.cuda.synchronize()

    return step


def main() -> None:
    warnings.simplefilter("ignore")
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    condition = torch.ones(1, dtype=torch.bool, device="cuda")
    asynchronous = host_time(lambda: torch._assert_async(condition))
    for name, work in {
        "check": lambda: torchblame.check(condition),
        "assert cond.all()": lambda: bool(condition.all()),
    }.items():
        ratio = median_ratio(host_time(work), asynchronous, 2)
        print(f"{name} over _assert_async, host time: {ratio:.2f}")

    step = gpt2_small_step()

    def timed(scope: Callable[[], Any]) -> float:
        with scope():
            return seconds(step, 2)

    plain = functools.partial(timed, contextlib.nullcontext)
    for name, scope in (
        ("torchblame", torchblame.detect_anomaly),
        ("stock", torch.autograd.detect_anomaly),
    ):
        ratio = median_ratio(functools.partial(timed, scope), plain, 5)
        print(f"GPT-2 small step under {name} over an unwatched one: {ratio:.2f}")


if __name__ == "__main__":
    main()
