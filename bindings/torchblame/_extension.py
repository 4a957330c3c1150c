"""Loads the extension that was built for this torch.

No other file imports ``_C``, and it cannot be found before this one has chosen its folder.
"""

import torchblame
from torchblame._binary_choice import binary_folder

torchblame.__path__.append(binary_folder())

# The viewer is loaded now, as there may be no memory for that by the time of a report.
from torchblame import _C, _viewer  # noqa: E402, F401

C = _C
