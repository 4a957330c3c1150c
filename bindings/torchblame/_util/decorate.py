"""Makes a context manager a decorator too."""

import functools
import inspect
import types
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

from torchblame._util.uncompiled import transparent

_Function = TypeVar("_Function", bound=Callable[..., Any])


@types.coroutine
def _resume_within(context: AbstractContextManager[object], body: Any) -> Generator[Any, Any, Any]:
    """Runs a generator or a coroutine, and leaves the context whenever that is suspended."""
    resume, argument = body.send, None
    while True:
        with context:
            try:
                yielded = resume(argument)
            except StopIteration as stop:
                return stop.value
        try:
            resume, argument = body.send, (yield yielded)
        except BaseException as error:
            resume, argument = body.throw, error


class Decorator:
    """Unlike `contextlib`'s, this covers the body of a generator or a coroutine as well."""

    _is_per_thread = True  # Then it must not hold for what the thread does between resumptions.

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
            if self._is_per_thread:
                return (yield from _resume_within(self._for_one_call(), function(*args, **kwargs)))
            with self._for_one_call():
                return (yield from function(*args, **kwargs))

        async def wait(*args: object, **kwargs: object) -> object:
            if self._is_per_thread:
                return await _resume_within(self._for_one_call(), function(*args, **kwargs))
            with self._for_one_call():
                return await function(*args, **kwargs)

        wrapper: Callable[..., object] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        return cast(_Function, functools.wraps(function)(wrapper))
