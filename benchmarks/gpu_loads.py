"""Training steps on a GPU. None of them waits for it."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], None]

WIDTH, HEADS, LAYERS, TOKENS, WORDS = 768, 12, 12, 1024, 50257


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU("tanh"),
            nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.project(self.norm(x)).split(WIDTH, 2)
        query, key, value = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.feed_forward(x))


def _shard(parts: Sequence[nn.Module]) -> None:
    """FSDP2 runs as one of eight ranks, whose collectives move nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = init_device_mesh("cuda", (8,))
    for part in parts:
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


class _Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(*(_Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.words.weight, std=0.02)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.words(ids) + self.places(torch.arange(TOKENS, device=ids.device))
        return F.linear(self.norm(self.blocks(x)), self.words.weight)


def gpt2_small(fused: bool, is_sharded: bool = False) -> Step:
    with torch.device("cuda"):
        model, ids = _Gpt2(), torch.randint(WORDS, (8, TOKENS))
    if is_sharded:
        _shard([*model.blocks, model])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=not fused, fused=fused)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = F.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def mlp(micro_batches: int) -> Step:
    """So small that the host's time for each launch is all that counts."""
    model = nn.Sequential(
        *(layer for _ in range(6) for layer in (nn.Linear(256, 256), nn.ReLU()))
    ).cuda()
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(64, 256).cuda()

    def step() -> None:
        for _ in range(micro_batches):
            model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


LOADS: dict[str, Callable[[], Step]] = {
    "GPT-2 small, foreach AdamW": lambda: gpt2_small(fused=False),
    "GPT-2 small, fused AdamW": lambda: gpt2_small(fused=True),
    "MLP": lambda: mlp(1),
    "MLP, 8 micro-batches": lambda: mlp(8),
}
