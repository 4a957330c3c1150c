"""Answers the calls of the extension, and annotates exceptions.

Importing this package connects the extension to the interpreter, so every layer above imports it.
"""

import atexit

from torchblame._extension import C
from torchblame._introspect.frames import MODULE_CALL
from torchblame._introspect.native_frames import keep_if_requested
from torchblame._runtime import answers, exiting

C.install(answers, MODULE_CALL)
C.set_reserve_aside()
keep_if_requested()
atexit.register(exiting.finish)
