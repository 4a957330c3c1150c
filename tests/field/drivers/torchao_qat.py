"""Trains a small transformer with torchao's fake quantisation, then converts it to int4."""

import torch
from common import checksum, descend, run, show_training
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.qat import QATConfig

VOCABULARY, WIDTH = 256, 128


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.RMSNorm(WIDTH)
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.feed_forward = nn.Sequential(
            nn.RMSNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.SiLU(),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x):
        heads = self.attention_in(self.attention_norm(x)).unflatten(-1, (3, 4, -1))
        mixed = nn.functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


def counting_tokens():
    return (torch.randint(VOCABULARY, (8, 1)) + torch.arange(65)) % VOCABULARY


def main():
    model = nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY, bias=False)
    )
    scheme = Int8DynamicActivationIntxWeightConfig(
        weight_dtype=torch.int4, weight_granularity=PerGroup(32)
    )
    quantize_(model, QATConfig(scheme, step="prepare"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(40):
        tokens = counting_tokens()
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        losses.append(descend(optimizer, loss))
    show_training(losses, model.parameters())

    quantize_(model, QATConfig(scheme, step="convert"))
    with torch.no_grad():
        print("quantised logits", checksum([model(counting_tokens())]))


if __name__ == "__main__":
    run(main)
