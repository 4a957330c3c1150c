"""The training and inference steps whose cost is measured."""

import atexit
import inspect
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Load:
    model: nn.Module
    step: Callable[[], object]


def _training(model: nn.Module, loss_of: Callable[[], Tensor]) -> Load:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> None:
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return Load(model, step)


def lstm(time_steps: int = 50) -> Load:
    cell, inputs = nn.LSTMCell(32, 32), torch.randn(time_steps, 8, 32)

    def loss() -> Tensor:
        state = torch.zeros(8, 32), torch.zeros(8, 32)
        for x in inputs:
            state = cell(x, state)
        return state[0].square().mean()

    return _training(cell, loss)


class _Unrolled(nn.LSTMCell):
    def forward(self, inputs: Tensor, _: object = None) -> Any:
        state = torch.zeros(8, 32), torch.zeros(8, 32)
        for x in inputs:
            state = super().forward(x, state)
        return state[0].square().mean()


def _lstm_as_rank(rank: int, path: str) -> Load:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{path}", rank=rank, world_size=2)
    model, inputs = nn.parallel.DistributedDataParallel(_Unrolled(32, 32)), torch.randn(50, 8, 32)
    return _training(model, lambda: model(inputs))


def be_peer(path: str, steps: int) -> None:
    load = _lstm_as_rank(1, path)
    for _ in range(steps):
        load.step()
    os._exit(0)  # gloo may abort a rank that ends right after a backward pass.


def lstm_with_peer(steps: int) -> Load:
    """The other rank is a process of its own, which takes this many steps."""
    path = os.path.join(tempfile.mkdtemp(), "store")
    atexit.register(shutil.rmtree, os.path.dirname(path))
    program = f"import loads; loads.be_peer({path!r}, {steps})"
    subprocess.Popen(
        [sys.executable, "-c", program], cwd=os.path.dirname(os.path.abspath(__file__))
    )
    return _lstm_as_rank(0, path)


def lstm_on_threads(count: int = 8) -> Load:
    loads, pool = [lstm(10) for _ in range(count)], ThreadPoolExecutor(count)
    models = nn.ModuleList(each.model for each in loads)
    return Load(models, lambda: list(pool.map(lambda each: each.step(), loads)))


def _gpt2(width: int, vocabulary: int = 1000) -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    config: dict[str, Any] = {"n_layer": 4, "n_head": 4, "n_embd": width, "n_positions": 128}
    model = GPT2LMHeadModel(
        GPT2Config(**config, vocab_size=vocabulary, bos_token_id=0, eos_token_id=0)
    )
    vars(model)["loss_type"] = "ForCausalLM"
    return model


def gpt2(width: int, batch: int, tokens: int, vocabulary: int = 1000) -> Load:
    model, ids = _gpt2(width, vocabulary), torch.randint(vocabulary, (batch, tokens))
    return _training(model, lambda: model(ids, labels=ids).loss)


def convolutions() -> Load:
    layers = [part for _ in range(6) for part in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    model, images = nn.Sequential(*layers), torch.randn(16, 32, 32, 32)
    return _training(model, lambda: model(images).square().mean())


def llama_block() -> Load:
    from transformers import LlamaConfig, LlamaModel

    sizes: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 344, "vocab_size": 256}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4)
    model: Any = LlamaModel(config).bfloat16()
    ids = torch.randint(256, (2, 64))
    return _training(model, lambda: model(ids).last_hidden_state.float().square().mean())


def generation() -> Load:
    model, prompt = _gpt2(64).eval(), torch.randint(1000, (1, 8))
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )

    @torch.no_grad()
    def step() -> None:
        tokens, cache = prompt, None
        for _ in range(8):
            output = model(tokens, use_cache=True, **{keyword: cache})
            tokens, cache = output.logits[:, -1:].argmax(-1), getattr(output, keyword)

    return Load(model, step)


def masked_attention() -> Load:
    """Computes a mask of -inf anew in every step, which is the observer's slow path."""
    model = nn.ModuleList(nn.Linear(64, 192) for _ in range(4))
    inputs, allowed = torch.randn(8, 32, 64), torch.ones(32, 32).tril()

    def loss() -> Tensor:
        x = inputs
        for layer in model:
            query, key, value = layer(x).chunk(3, -1)
            x = x + F.softmax(query @ key.mT / 8 + allowed.log(), -1) @ value
        return x.square().mean()

    return _training(model, loss)


def sparse_embedding(rows: int = 1_000_000) -> Load:
    """Trains a few rows of a large table in each step."""
    model = nn.Sequential(
        nn.EmbeddingBag(rows, 64, sparse=True), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1)
    )
    optimizers: tuple[torch.optim.Optimizer, ...] = (
        torch.optim.SparseAdam(model[0].parameters()),
        torch.optim.AdamW(model[1:].parameters()),
    )
    batches = itertools.cycle(torch.randint(rows, (8, 256, 8)))

    def step() -> None:
        model.zero_grad()
        model(next(batches)).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()

    return Load(model, step)


def replay_buffer(rows: int = 1_000_000) -> Load:
    """Writes a few rows of a large buffer in each step, and trains on a sample of it."""
    model = nn.Sequential(
        nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
    )
    observations, priorities = torch.zeros(rows, 64), torch.ones(rows)

    def loss() -> Tensor:
        observations[torch.randint(rows, (64,))] = torch.randn(64, 64)
        sample = torch.randint(rows, (256,))
        errors: Tensor = (model(observations[sample]).squeeze(1) - 1).square()
        weighted = errors / priorities[sample]
        priorities[sample] = errors.detach() + 1
        return weighted.mean()

    return _training(model, loss)


LOADS: dict[str, Callable[[], Load]] = {
    "lstm": lstm,
    "gpt2-64": lambda: gpt2(64, 2, 32),
    "gpt2-256": lambda: gpt2(256, 4, 128),
    "conv": convolutions,
    "llama-bf16": llama_block,
    "generation": generation,
    "masked": masked_attention,
    "sparse": sparse_embedding,
    "buffer": replay_buffer,
    "threads": lstm_on_threads,
}
