"""Trains a Llama whose blocks are compiled, under bfloat16 autocast and with a padding mask."""

import torch
from common import run, show_training
from transformers import LlamaConfig, LlamaForCausalLM


def main():
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        attention_dropout=0.1,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    for block in model.model.layers:
        block.compile(backend="aot_eager")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-3), []
    for step in range(40):
        ids = torch.randint(512, (8, 24 + 8 * (step % 3)))
        mask = torch.arange(ids.size(1)) < torch.randint(8, 24, (8, 1))
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(ids, attention_mask=mask, labels=ids.where(mask, -100)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    show_training(losses, model.parameters())


if __name__ == "__main__":
    run(main)
