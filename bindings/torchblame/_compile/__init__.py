"""Carries checks and callbacks through compiled and exported graphs."""

import torchblame._runtime  # noqa: F401
