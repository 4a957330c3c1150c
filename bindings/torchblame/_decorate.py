"""Makes a context manager a decorator too."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from torchblame._uncompiled import transparent

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Decorator:
    """Unlike `contextlib`'s, this covers the body of a generator or a coroutine as well."""

    def _for_one_call(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], self)

    def __call__(self, function: _Function) -> _Function:
        if not callable(function):
            raise TypeError(f"expected a function to decorate, got {type(function).__name__}")

        @transparent
        def call(*args: object, **kwargs: object) -> object:
            with self._for_one_call():
                return function(*args, **kwargs)

        def generate(*args: object, **kwargs: object) -> Any:
            with self._for_one_call():
                return (yield from function(*args, **kwargs))

        async def wait(*args: object, **kwargs: object) -> object:
            with self._for_one_call():
                return await function(*args, **kwargs)

        wrapper: Callable[..., object] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        return cast(_Function, functools.wraps(function)(wrapper))
