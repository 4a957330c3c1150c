"""Lets Lightning raise the rate until the loss explodes, then fits with warm restarts."""

import lightning
import torch
from common import run, show_training
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [each for _ in range(4) for each in (nn.Linear(128, 128), nn.ReLU())]
        self.layers = nn.Sequential(*blocks, nn.Linear(128, 1))
        self.lr = 1e-3
        self.losses = []

    def training_step(self, batch):
        points, targets = batch
        loss = nn.functional.mse_loss(self.layers(points), targets)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.lr)
        restarts = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 32)
        return [optimizer], [{"scheduler": restarts, "interval": "step"}]


def main():
    model, points = Regressor(), torch.randn(8192, 128)
    loader = DataLoader(TensorDataset(points, points[:, :4].sum(1, True).sin()), 256, shuffle=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=4,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    Tuner(trainer).lr_find(model, loader, min_lr=1e-5, max_lr=100.0, num_training=60)
    assert max(model.losses) > 10 * model.losses[0]
    trainer.fit(model, loader)
    show_training(model.losses, model.parameters())


if __name__ == "__main__":
    run(main)
