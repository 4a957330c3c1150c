"""Every patch to torch's Python. They are in place only while a scope or a replay needs them."""

import contextlib
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType, TracebackType
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torchblame._introspect.batch import tensors_in
from torchblame._patches import loader as _loader
from torchblame._reports.attach import attach, stored_report
from torchblame._runtime import answers as _glue
from torchblame._runtime.annotate import diagnose
from torchblame._runtime.install import C
from torchblame._util.imports import when_imported
from torchblame._util.uncompiled import transparent, uncompiled

Function = Callable[..., Any]


def _wrapping(make: Callable[[Function], Function]) -> Callable[[Function], Function]:
    return lambda original: functools.wraps(original)(make(original))


def _engine(original: Any) -> object:
    engine = type("Engine", (type(original),), {})()  # The compiler knows the engine by its type.
    engine.run_backward = functools.partial(C.run_backward, original.run_backward)
    return engine


@_wrapping
def _set_anomaly_enabled(_: Function) -> Function:
    @uncompiled
    def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
        C.set_torch_switch(enabled, check_nan)

    return set_anomaly_enabled


def _reading_switch(position: int) -> Callable[[Function], Function]:
    return lambda _: uncompiled(lambda: C.torch_switch()[position])


class _StepCount(threading.local):
    value = 0
    limit: int | None = None


class StepRefused(BaseException):
    """Ends a rerun that has got further than the first run, before it changes the weights."""


optimizer_steps = _StepCount()


@uncompiled
def _before_step(optimizer: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
    if torch.compiler.is_compiling() or not alarms.users:
        return
    _glue.optimizers[id(optimizer)] = optimizer
    has_closure = kwargs.get("closure") is not None or any(map(callable, args[1:]))
    skips_by_itself = hasattr(optimizer, "found_inf") or "grad_scaler" in kwargs
    C.before_optimizer_step(optimizer.param_groups, has_closure or skips_by_itself)
    if optimizer_steps.value == optimizer_steps.limit and not has_closure:
        raise StepRefused


@uncompiled
def _after_step(*_: object) -> None:
    if not torch.compiler.is_compiling() and alarms.users:
        optimizer_steps.value += 1
        C.after_optimizer_step()


@_wrapping
def _scale(original: Function) -> Function:
    @transparent
    def scale(self: Any, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self._enabled and self._scale is not None and not torch.compiler.is_compiling():
            pairs = zip(tensors_in(outputs), tensors_in(scaled), strict=False)
            for (_, loss), (_, product) in pairs:
                C.note_scaled_loss(loss, product, self._scale)
        return scaled

    return scale


@_wrapping
def _fetch(original: Function) -> Function:
    @transparent
    def fetch(self: object, possibly_batched_index: object) -> object:
        leaves_process = sys._getframe(1).f_code.co_name == "_worker_loop"
        batch = original(self, possibly_batched_index)
        return _loader.hand_on_batch(self, possibly_batched_index, batch, leaves_process)

    return fetch


def _watched_worker(worker_loop: Function | None, *args: Any, **kwargs: Any) -> None:
    """A worker that was not forked must start watching by itself."""
    if not C.is_tracing_nodes():
        acquire()
        C.open_scope(C.next_tick(), C.Policy(True, False, None, 0))
    (worker_loop or _original_worker_loop)(*args, **kwargs)


_original_worker_loop = torch.utils.data._utils.worker._worker_loop


def _worker_loop(original: Function) -> Function:
    # torch's own function cannot be pickled while this one has its name.
    return functools.partial(
        _watched_worker, None if original is _original_worker_loop else original
    )


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    if traceback is None:
        return None
    rest = _without_our_frames(traceback.tb_next)
    if traceback.tb_frame.f_code.co_filename == __file__:
        return rest
    return TracebackType(rest, traceback.tb_frame, traceback.tb_lasti, traceback.tb_lineno)


@_wrapping
def _wrap_exception(original: Function) -> Function:
    def __init__(self: Any, exc_info: Any = None, *args: object, **kwargs: object) -> None:
        caught: Any = exc_info or sys.exc_info()
        kind, error, traceback = caught
        with contextlib.suppress(Exception):
            self._torchblame_report = stored_report(error) or C.make_report(
                diagnose(error, traceback)
            )
            traceback = _without_our_frames(traceback)
        original(self, (kind, error, traceback), *args, **kwargs)

    return __init__


@_wrapping
def _reraise(original: Function) -> Function:
    def reraise(self: Any) -> None:
        try:
            original(self)
        except Exception as error:
            if report := getattr(self, "_torchblame_report", None):
                attach(error, report)
            raise

    return reraise


@_wrapping
def _call_compiled_graph(original: Function) -> Function:
    @transparent
    def __call__(self: Any, inputs: Any) -> object:
        return C.run_compiled(original, self, inputs, self.mutated_input_idxs)

    return __call__


class _Patch:
    """Replaces the attribute at a dotted path. If this torch lacks it, one feature is off."""

    def __init__(self, path: str, make: Callable[[Any], object], feature: str) -> None:
        self._path, self._make, self._feature = path, make, feature
        self._owner: object = None
        self._original: object = None
        self._replacement: object = None
        self._applied = False
        self._missing = False

    def apply(self) -> None:
        if self._missing:
            return
        *parents, name = self._path.split(".")
        try:
            self._owner = functools.reduce(getattr, parents[1:], torch)
            original = getattr(self._owner, name)
            # The flag alone would not do: Ctrl-C can come between setting it and the attribute.
            if original is not self._original:
                if self._applied:
                    return
                self._original, self._replacement = original, self._make(original)
        except AttributeError:
            self._missing = True
            warnings.warn(
                f"this torch has no {self._path}, so torchblame does without {self._feature}",
                RuntimeWarning,
                stacklevel=2,
            )
            return
        self._applied = True
        setattr(self._owner, name, self._replacement)

    def undo(self) -> None:
        name = self._path.rpartition(".")[2]
        # If another library has wrapped ours, it stays. It does nothing while nobody watches.
        if self._applied and getattr(self._owner, name) is self._replacement:
            setattr(self._owner, name, self._original)
            self._applied = False


_DATA = "torch.utils.data._utils"
_ALARM_PATCHES = [
    _Patch("torch.autograd.Variable._execution_engine", _engine, "alarms in backward"),
    _Patch("torch.amp.GradScaler.scale", _scale, "knowing of loss scaling"),
]
_WATCH_PATCHES = [
    _Patch("torch.set_anomaly_enabled", _set_anomaly_enabled, "torch's own switch"),
    _Patch("torch.is_anomaly_enabled", _reading_switch(0), "torch's own switch"),
    _Patch("torch.is_anomaly_check_nan_enabled", _reading_switch(1), "torch's own switch"),
    _Patch(f"{_DATA}.fetch._MapDatasetFetcher.fetch", _fetch, "dataset indices"),
    _Patch(f"{_DATA}.fetch._IterableDatasetFetcher.fetch", _fetch, "births in loaders"),
    _Patch(f"{_DATA}.worker._worker_loop", _worker_loop, "watching spawned workers"),
    _Patch("torch._utils.ExceptionWrapper.__init__", _wrap_exception, "errors in workers"),
    _Patch("torch._utils.ExceptionWrapper.reraise", _reraise, "errors in workers"),
]
_COMPILER_PATCH = _Patch(
    "torch._inductor.output_code.CompiledFxGraph.__call__",
    _call_compiled_graph,
    "blaming compiled calls",
)


@contextlib.contextmanager
def _applied(patches: list[_Patch]) -> Iterator[None]:
    for patch in patches:
        patch.apply()
    yield
    for patch in patches:
        patch.undo()


@functools.cache
def _install_optimizer_hooks() -> None:
    """These stay for good: to remove one would break a step that is going through the hooks."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@contextlib.contextmanager
def _alarm_patches() -> Iterator[None]:
    with _applied(_ALARM_PATCHES):
        _install_optimizer_hooks()
        yield


@contextlib.contextmanager
def _watch_patches() -> Iterator[None]:
    def patch_compiler(module: ModuleType) -> None:
        # Its package gets the attribute only after this, as the import's last act.
        vars(sys.modules["torch._inductor"]).setdefault("output_code", module)
        _COMPILER_PATCH.apply()

    hook = when_imported("torch._inductor.output_code", patch_compiler)
    with _applied(_WATCH_PATCHES):
        yield
    hook.cancel()
    _COMPILER_PATCH.undo()


class _Shared:
    """Patches that stay for as long as anyone needs them."""

    def __init__(self, install: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._install = install
        self.users = 0
        self._installed = contextlib.ExitStack()
        self._new_lock()
        os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if self.users == 0:
                self._installed.enter_context(self._install())
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self.users -= 1
            if self.users == 0:
                self._installed.close()


alarms = _Shared(_alarm_patches)
_watching = _Shared(_watch_patches)


def acquire() -> None:
    alarms.__enter__()
    _watching.__enter__()


def release() -> None:
    _watching.__exit__()
    alarms.__exit__()
