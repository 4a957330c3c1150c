"""Prints the folder of this interpreter's torch, without the seconds that importing it takes."""

import importlib.util
import os
import sys

spec = importlib.util.find_spec("torch")
if spec is None or spec.origin is None:
    sys.exit(f"{sys.executable} has no torch")
print(os.path.dirname(spec.origin))
