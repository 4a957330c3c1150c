"""Lightning's learning-rate finder lets the run diverge on purpose, and then restores it."""

from torchblame._patches.ignoring import ignored
from torchblame._patches.patch import Patch

PATCHES = [
    Patch(f"{package}.callbacks.lr_finder", "LearningRateFinder.lr_find", ignored, "knowing of it")
    for package in ("lightning.pytorch", "pytorch_lightning")
]
