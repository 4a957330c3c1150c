"""The public functions. They validate their arguments, and call the layers below."""

# Watching may begin as the import of torch ends, and must then find no lower layer half loaded.
import torch  # noqa: F401

import torchblame._runtime  # noqa: F401
