"""Checks for programs made by ``torch.export``."""

from torchblame._compile.range_checks import add_checks

__all__ = ["add_checks"]
