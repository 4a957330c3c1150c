"""Carries checks and callbacks through compiled and exported graphs."""

# Watching may begin as the import of torch ends, and must then find no lower layer half loaded.
import torch  # noqa: F401

import torchblame._runtime  # noqa: F401
