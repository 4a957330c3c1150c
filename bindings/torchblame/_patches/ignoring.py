"""For functions of libraries that meet non-finite values on purpose."""

from torchblame._extension import C
from torchblame._patches.patch import Function, wrapping
from torchblame._util.uncompiled import transparent


@wrapping
def ignored(original: Function) -> Function:
    @transparent
    def call(*args: object, **kwargs: object) -> object:
        ignoring = C.ignore_guard()
        try:
            ignoring.open()
            return original(*args, **kwargs)
        finally:
            ignoring.close()

    return call
