"""Fits and validates a LightningModule with a compiled network and a torchmetrics accuracy."""

import lightning
import torch
from common import clusters, run, show_training
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 10))
        # Dynamo fails to trace the metric's update, so only the network is compiled.
        self.layers = torch.compile(layers)
        self.accuracy = MulticlassAccuracy(10)

    def forward(self, points):
        return self.layers(points)

    def training_step(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self(points), labels)

    def validation_step(self, batch):
        points, labels = batch
        self.accuracy.update(self(points), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


class LossHistory(lightning.Callback):
    def __init__(self):
        self.losses = []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_index):
        self.losses.append(outputs["loss"].item())


def main():
    model, history = Classifier(), LossHistory()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        gradient_clip_val=1.0,
        callbacks=[history],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    dataset = TensorDataset(*clusters(8192, 64, 10))
    trainer.fit(model, DataLoader(dataset, 256, shuffle=True), DataLoader(dataset, 256))
    show_training(history.losses, model.parameters())
    print("accuracy", trainer.callback_metrics["accuracy"].item())


if __name__ == "__main__":
    run(main)
