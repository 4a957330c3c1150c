"""Every patch to torch, in one file for each subject."""

import torchblame._runtime  # noqa: F401
