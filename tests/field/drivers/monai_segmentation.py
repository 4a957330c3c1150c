"""Trains MONAI's U-Net on crops from loader workers, then validates it with a sliding window."""

import torch
from common import descend, run, show_training, smooth_images
from monai import transforms
from monai.data import DataLoader, Dataset
from monai.inferers import sliding_window_inference
from monai.losses import DiceLoss
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.utils import set_determinism

KEYS = ["image", "label"]


def scans(count, size):
    return [
        {"image": blobs + 0.1 * torch.randn_like(blobs), "label": (blobs > 0.5).float()}
        for blobs in smooth_images(count, 1, size)
    ]


def main():
    set_determinism(0)
    augment = transforms.Compose(
        [
            transforms.ScaleIntensityd("image"),
            transforms.RandSpatialCropd(KEYS, roi_size=(96, 96)),
            transforms.RandFlipd(KEYS, prob=0.5),
        ]
    )
    loader = DataLoader(Dataset(scans(192, 128), augment), batch_size=8, num_workers=2)
    model = UNet(2, 1, 1, channels=(16, 32, 64), strides=(2, 2), num_res_units=1)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    dice_loss = DiceLoss(sigmoid=True)
    losses = [descend(optimizer, dice_loss(model(b["image"]), b["label"])) for b in loader]
    show_training(losses, model.parameters())

    model.eval()
    dice = DiceMetric()
    validation = Dataset(scans(48, 192), transforms.ScaleIntensityd("image"))
    with torch.no_grad():
        for batch in DataLoader(validation, batch_size=2):
            logits = sliding_window_inference(batch["image"], (96, 96), 9, model)
            dice(logits > 0, batch["label"])
    print("dice", dice.aggregate().item())


if __name__ == "__main__":
    run(main)
