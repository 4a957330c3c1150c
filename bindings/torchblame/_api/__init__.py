"""The public functions. They validate their arguments, and call the layers below."""

import torchblame._runtime  # noqa: F401
