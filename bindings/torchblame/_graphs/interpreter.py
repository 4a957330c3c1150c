"""Runs the steps of a kept graph, each on the stack that it was traced from."""

import contextlib
import re
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils._device import _device_constructors

from torchblame._extension import C
from torchblame._graphs import inductor_random, vetting
from torchblame._graphs.kept import NARROW, KeptGraph, ResultOf, Step, Steps
from torchblame._graphs.stacks import Stacks
from torchblame._introspect.frames import RawFrame
from torchblame._introspect.source import expression_at
from torchblame._util.headroom import headroom

_BYTES_BETWEEN_LOOKS = 16 << 20
_DEVICE_NAME = re.compile(r"cpu|cuda(:\d+)?")
# These only say how their body is to be compiled, and have this many arguments of their own.
_WRAPPERS = {"tag_activation_checkpoint": 0, "wrap": 0, "invoke_subgraph": 1}


def _memory_left() -> int | None:
    room = headroom()
    return room.left if room else None


class Failure(NamedTuple):
    """An exception that an op has raised."""

    error: Exception
    callers: list[RawFrame]
    inside: TracebackType | None


class _Subgraph:
    """It can be called, and `fx.Interpreter` takes it for a graph of one node."""

    def __init__(self, run: Callable[..., object]) -> None:
        self._run = run

    def __call__(self, *args: object) -> object:
        return self._run(*args)

    def named_modules(self) -> Iterator[object]:
        return iter(())

    @property
    def graph(self) -> fx.Graph:
        def run(args: list[object]) -> object:
            return self._run(*args)

        graph = fx.Graph()
        graph.output(graph.call_function(run, (graph.placeholder("*args"),)))
        return graph


def _call_body(own_arguments: int) -> Callable[..., object]:
    return lambda body, *args, **_: body(*args[own_arguments:])


def _is_call_of_numpy(step: Step) -> bool:
    """Dynamo traces NumPy as torch, and leaves only a view where the program calls `numpy`."""
    call = step.site and expression_at(step.site[-1].code.co_filename, step.site[-1].position)
    return getattr(getattr(call, "func", None), "attr", None) == "numpy"


class Interpreter:
    """One run. It is a context manager, which ends whatever autocast the graph has begun."""

    def __init__(self, graph: KeptGraph, stacks: Stacks, is_wide: bool, is_outline: bool) -> None:
        self.failure: Failure | None = None
        self.backward_stack: list[RawFrame] = []
        self._graph, self._stacks = graph, stacks
        self._is_wide, self._is_outline = is_wide, is_outline
        self._autocasts: list[torch.autocast] = []
        self._headroom = None if is_outline else _memory_left()
        self._new_bytes = 0

    def __enter__(self) -> "Interpreter":
        for device, dtype in {} if self._is_wide else self._graph.autocast.items():
            self._enter_autocast(device, dtype)
        return self

    def __exit__(self, *_: object) -> None:
        while self._autocasts:
            self._exit_autocast()

    def _enter_autocast(
        self, device: str, dtype: Any = None, enabled: bool = True, *_: object
    ) -> None:
        # torch's cache of casts is the program's.
        mode = torch.autocast(device, dtype, enabled and not self._is_wide, cache_enabled=False)
        self._autocasts.append(mode.__enter__())

    def _exit_autocast(self, *_: object) -> None:
        self._autocasts.pop().__exit__(None, None, None)

    def call(self, stack: list[RawFrame], function: Any, /, *args: object, **kwargs: object) -> Any:
        try:
            return C.call_from(stack, function, args, kwargs)
        except Exception as error:
            if self.failure is None and error.__traceback__ is not None:
                self.failure = Failure(error, stack, error.__traceback__.tb_next)
            raise

    def run(self, body: Steps, inputs: list[Any], depth: int = 0) -> Any:
        """``depth`` counts the traced frames outside a subgraph."""
        given = iter(inputs)
        values: dict[int, Any] = {}
        for index, step in enumerate(body.steps):
            args, kwargs = fx.node.map_aggregate(
                (step.args, step.kwargs),
                lambda each: self._argument(each, values, step),  # noqa: B023
            )
            if step.kind == "output":
                return args[0] if body is not self._graph.body else self._narrowed(step, args[0])
            if step.kind == "placeholder":
                values[index] = next(given)
            elif step.kind == "get_attr":
                values[index] = self._constant(step.target)
            else:
                function, args, kwargs = self._call_for(step, args, dict(kwargs))
                values[index] = self.call(self._stack_of(step, depth), function, *args, **kwargs)
                self._count_memory(values[index])
            for unneeded in step.last_reads:
                del values[unneeded]
        return ()

    def _constant(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        dtype = torch.float32 if self._is_wide and value.dtype in NARROW else value.dtype
        return value.to("meta" if self._is_outline else value.device, dtype, copy=True)

    def _stack_of(self, step: Step, depth: int) -> list[RawFrame]:
        if self.backward_stack:  # The step is of a custom Function's own `backward`.
            return self.backward_stack + self._stacks.frames_of(step.site, depth)
        return self._stacks.at(step.site)

    def _argument(self, given: Any, values: dict[int, Any], step: Step) -> Any:
        if isinstance(given, ResultOf):
            value = values[given.index]
            if isinstance(value, Steps):
                return _Subgraph(lambda *args: self.run(value, list(args), len(step.site)))
            return value
        if self._is_wide and isinstance(given, torch.dtype) and given in NARROW:
            return torch.float32
        is_device = isinstance(given, torch.device | str) and _DEVICE_NAME.fullmatch(str(given))
        is_for_autocast = vetting.name_of(step.target) == "_enter_autocast"
        return "meta" if self._is_outline and is_device and not is_for_autocast else given

    def _call_for(self, step: Step, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
        target, name = step.target, vetting.name_of(step.target)
        if step.kind == "call_method":
            if self._is_wide and name in ("half", "bfloat16"):
                name = "float"
            if self._is_outline and name in ("cpu", "cuda"):
                return args[0].to, ("meta",), {}
            if self._is_outline and name == "view_as" and _is_call_of_numpy(step):
                return C.outline_of_array, args[:1], {}
            return getattr(args[0], name), args[1:], kwargs
        if name in ("_enter_autocast", "_exit_autocast"):
            return getattr(self, name), args, kwargs
        if vetting.only_chooses_kernels(target):
            return tuple, (), {}
        if isinstance(target, torch._ops.HigherOrderOperator) and name in _WRAPPERS:
            return _call_body(_WRAPPERS[name]), args, kwargs
        if self._is_outline and target in _device_constructors():
            kwargs["device"] = "meta"
        elif not self._is_outline and self._graph.has_inductors_numbers:
            target = inductor_random.SUBSTITUTES.get(target, target)
        return target, args, kwargs

    def _narrowed(self, output: Step, results: Any) -> list[object]:
        """A kernel rounds what it stores, which may overflow on the line that has made it."""
        narrowed = list(results)
        for position, given in enumerate(output.args[0] if self._is_wide else ()):
            maker = self._graph.body.steps[given.index] if isinstance(given, ResultOf) else None
            if maker is not None and maker.dtype in NARROW:
                narrowed[position] = self.call(
                    self._stack_of(maker, 0), results[position].to, maker.dtype
                )
        return narrowed

    def _count_memory(self, result: object) -> None:
        """The host kills a process for want of memory, so a run takes only half of what is free."""
        if self._headroom is None or type(result) is not Tensor or not result.is_cpu:
            return
        with contextlib.suppress(RuntimeError):  # A sparse tensor has no such size.
            self._new_bytes += result.nbytes
        if self._new_bytes >= _BYTES_BETWEEN_LOOKS:
            self._new_bytes = 0
            if (_memory_left() or 0) < self._headroom // 2:
                raise MemoryError
