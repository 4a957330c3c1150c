"""Trains a diffusion U-Net under accelerate with a schedule-free optimizer, then samples."""

import torch
from accelerate import Accelerator
from common import checksum, run, show_training, smooth_images
from diffusers import DDIMScheduler, UNet2DModel
from schedulefree import AdamWScheduleFree
from torch.utils.data import DataLoader


def main():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = UNet2DModel(
        sample_size=32,
        block_out_channels=(16, 16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
    )
    scheduler = DDIMScheduler()
    model, optimizer, loader = accelerator.prepare(
        model,
        AdamWScheduleFree(model.parameters(), lr=2e-3, warmup_steps=4),
        DataLoader(smooth_images(160, 3, 32) * 2 - 1, batch_size=4, shuffle=True),
    )
    optimizer.train()
    losses = []
    for images in loader:
        with accelerator.accumulate(model):
            noise = torch.randn_like(images)
            times = torch.randint(scheduler.config.num_train_timesteps, (len(images),))
            predicted = model(scheduler.add_noise(images, noise, times), times).sample
            loss = torch.nn.functional.mse_loss(predicted, noise)
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    optimizer.eval()
    show_training(losses, model.parameters())

    model.eval()
    scheduler.set_timesteps(20)
    samples = torch.randn(8, 3, 32, 32)
    with torch.no_grad():
        for time in scheduler.timesteps:
            samples = scheduler.step(model(samples, time).sample, time, samples).prev_sample
    print("samples", checksum([samples]))


if __name__ == "__main__":
    run(main)
