"""The command line. Nothing here imports torch before the program does."""

import os
import time

# This package is imported as the interpreter starts, before the program can change its folder.
STARTED = time.time()
try:
    STARTED_IN = os.getcwd()
except OSError:  # That folder has been removed.
    STARTED_IN = os.sep
