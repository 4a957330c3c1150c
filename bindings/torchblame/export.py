"""Checks for programs made by ``torch.export``."""

from torchblame._range_checks import add_checks

__all__ = ["add_checks"]
