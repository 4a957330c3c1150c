"""One clip is silent, and a worker normalises it. Run: python -m torchblame data_loader.py"""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset


class Clips(Dataset[Tensor]):
    def __len__(self) -> int:
        return 32

    def __getitem__(self, index: int) -> Tensor:
        clip = torch.randn(8) * (index != 21)
        return clip / clip.abs().max()  # <- blame


if __name__ == "__main__":
    model = nn.Linear(8, 1)
    for clips in DataLoader(Clips(), batch_size=4, shuffle=True, num_workers=2):
        model(clips).mean().backward()
