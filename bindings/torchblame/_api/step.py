"""`step`: context for whatever fails inside."""

import itertools
import operator

from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect.current_step import StepContext
from torchblame._runtime.annotate import annotate
from torchblame._util.decorate import Decorator
from torchblame._util.uncompiled import uncompiled


@uncompiled
def _leave(guard: C.Guard, error: BaseException | None) -> None:
    if error is None:
        C.deliver_queued(False)
    else:
        annotate(error, guard.tick)


class step(Decorator):
    """One training step of this thread or task, as a context manager or a decorator.

    An exception that escapes gains one note with the module call frames, the failing module's
    inputs, the index and a summary of the batch. It needs no `detect_anomaly`.

    Args:
        model: Its buffers are audited even if none of its modules has made a node.
        index: The step's number. A decorator without one counts its calls from 0.
        batch: Tensors, strings and numbers in dicts, lists, tuples and dataclasses.
    """

    __module__ = "torchblame"

    def __init__(
        self, model: Module | None = None, index: int | None = None, batch: object = None
    ) -> None:
        if model is not None and not isinstance(model, Module):
            advice = "; as a decorator, write @step()" if callable(model) else ""
            raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}{advice}")
        if index is not None and not hasattr(index, "__index__"):
            raise TypeError(f"index must be an int, got {type(index).__name__}")
        self._model, self._batch = model, batch
        self._index = None if index is None else operator.index(index)
        self._calls = itertools.count()

    def _for_one_call(self) -> "step":
        index = next(self._calls) if self._index is None else self._index
        return step(self._model, index, self._batch)

    @uncompiled
    def _plan(self) -> "tuple[C.Guard, step]":
        return C.step_guard(self._index, StepContext(self._model, self._batch)), self

    __enter__ = C.enter_method(_plan)
    __exit__ = C.exit_method(_leave)
