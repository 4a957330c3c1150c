"""The command line. Nothing here imports torch before the program does."""

import time

STARTED = time.time()  # This package is imported as the interpreter starts.
