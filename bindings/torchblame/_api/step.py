"""`step`: context for whatever fails inside."""

import itertools
import operator
from types import TracebackType
from typing import Self

from torch.nn import Module

from torchblame._extension import C
from torchblame._introspect.current_step import OpenStep, steps
from torchblame._runtime.annotate import annotate
from torchblame._util.decorate import Decorator
from torchblame._util.uncompiled import uncompiled


class step(Decorator):
    """One training step on this thread, as a context manager or a decorator.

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
    def __enter__(self) -> Self:
        outer_index = C.swap_step(self._index)
        steps.open.append(OpenStep(self, self._model, self._batch, outer_index, C.next_tick()))
        return self

    def _make_innermost(self) -> bool:
        """Tasks and generators that share a thread may close their steps in any order."""
        entries = steps.open
        if entries and entries[-1].owner is self:
            return True
        own = [position for position, entry in enumerate(entries) if entry.owner is self]
        if own:
            entry = entries.pop(own[-1])
            entries[own[-1]] = entries[own[-1]]._replace(outer_index=entry.outer_index)
            entries.append(entry._replace(outer_index=C.swap_step(self._index)))
        return bool(own)

    @uncompiled
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._make_innermost():  # A generator that is finalised on another thread.
            return
        try:
            if error is None:
                C.deliver_queued(False)
            else:
                annotate(error, steps.open[-1].opened_at)
        finally:
            C.swap_step(steps.open.pop().outer_index)
