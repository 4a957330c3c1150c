"""Trains an x-transformers decoder to count under bfloat16 autocast, then generates from it."""

import torch
from common import descend, run, show_training
from x_transformers import AutoregressiveWrapper, Decoder, TransformerWrapper

VOCABULARY = 256


def main():
    layers = Decoder(dim=64, depth=2, heads=4, attn_dim_head=16, rotary_pos_emb=True, ff_glu=True)
    model = AutoregressiveWrapper(
        TransformerWrapper(num_tokens=VOCABULARY, max_seq_len=64, attn_layers=layers)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    losses = []
    for _ in range(32):
        tokens = (torch.randint(VOCABULARY, (8, 1)) + torch.arange(65)) % VOCABULARY
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(tokens)
        losses.append(descend(optimizer, loss))
    show_training(losses, model.parameters())
    print("generated", model.generate(tokens[:2, :8], 48).tolist())


if __name__ == "__main__":
    run(main)
