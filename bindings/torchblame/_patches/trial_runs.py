"""Runs in which a library meets non-finite values on purpose, and which it then discards."""

import torch

from torchblame._patches.ignoring import ignored
from torchblame._patches.patch import Patch

# Lightning's learning-rate finder lets the run diverge, and then restores it.
PATCHES = [
    Patch(f"{package}.callbacks.lr_finder", "LearningRateFinder.lr_find", ignored, "knowing of it")
    for package in ("lightning.pytorch", "pytorch_lightning")
]

# A stage of a pipeline learns its shapes by running on uninitialised memory.
if torch.__version__ >= "2.12":
    PATCHES += [
        Patch(
            "torch.distributed.pipelining.stage",
            f"PipelineStage._{direction}_metadata_inference",
            ignored,
            "knowing of its trial run",
        )
        for direction in ("forward", "backward")
    ]
