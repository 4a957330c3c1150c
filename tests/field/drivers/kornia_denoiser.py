"""Trains a denoiser on images that kornia augments, with its SSIM and edge losses."""

import kornia
import torch
from common import descend, run, show_training, smooth_images
from torch import nn


def main():
    augment = kornia.augmentation.AugmentationSequential(
        kornia.augmentation.RandomAffine(degrees=20, scale=(1.0, 1.3), p=0.8),
        kornia.augmentation.ColorJiggle(0.1, 0.1, 0.1, 0.05, p=0.8),
        kornia.augmentation.RandomHorizontalFlip(),
    )
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 3, padding=1), nn.Sigmoid()
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(24):
        clean = augment(smooth_images(12, 3, 64))
        denoised = model(clean + 0.1 * torch.randn_like(clean))
        edges = nn.functional.l1_loss(kornia.filters.sobel(denoised), kornia.filters.sobel(clean))
        losses.append(descend(optimizer, kornia.losses.ssim_loss(denoised, clean, 5) + edges))
    show_training(losses, model.parameters())


if __name__ == "__main__":
    run(main)
