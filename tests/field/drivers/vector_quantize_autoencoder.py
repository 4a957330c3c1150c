"""Trains a convolutional autoencoder whose bottleneck is the default VectorQuantize."""

import torch
from common import descend, run, show_training, smooth_images
from torch import nn
from vector_quantize_pytorch import VectorQuantize


def main():
    encoder = nn.Sequential(nn.Conv2d(3, 16, 4, 2, 1), nn.GELU(), nn.Conv2d(16, 32, 4, 2, 1))
    quantiser = VectorQuantize(dim=32, codebook_size=256)
    decoder = nn.Sequential(
        nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(16, 3, 4, 2, 1)
    )
    model = nn.ModuleList([encoder, quantiser, decoder])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses = []
    for _ in range(60):
        images = smooth_images(48, 3, 32)
        codes, _, commitment = quantiser(encoder(images).flatten(2).mT)
        rebuilt = decoder(codes.mT.unflatten(2, (8, 8)))
        losses.append(descend(optimizer, nn.functional.l1_loss(rebuilt, images) + commitment))
    show_training(losses, model.state_dict().values())


if __name__ == "__main__":
    run(main)
