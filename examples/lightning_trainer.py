"""One target is negative. Run: python -m torchblame lightning_trainer.py [processes]"""

import sys

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from torchblame.lightning import StepCallback


class Regressor(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        features, price = batch
        target = price.log()  # <- blame
        return nn.functional.mse_loss(self.net(features).float(), target)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


prices = torch.ones(32, 1)
prices[19] = -1
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(sys.argv[1]) if sys.argv[1:] else 1,
    precision="bf16-mixed",
    accumulate_grad_batches=2,
    gradient_clip_val=1.0,
    max_epochs=1,
    barebones=True,
    callbacks=[StepCallback()],
)
trainer.fit(Regressor(), DataLoader(TensorDataset(torch.ones(32, 4), prices), batch_size=2))
