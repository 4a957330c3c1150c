"""Lets a DataLoader worker that is not forked watch with the options of its parent."""

import contextlib
import dataclasses
import pickle
from collections.abc import Callable

import torch

from torchblame._patches.patch import Function, Patch
from torchblame._util.options import Options

_TORCHS_LOOP = torch.utils.data._utils.worker._worker_loop

Watch = Callable[[Options], object]


def _pickled_handler(options: Options) -> bytes | None:
    try:
        return pickle.dumps(options.on_anomaly) if callable(options.on_anomaly) else None
    except Exception:  # A lambda cannot travel, and the worker must start all the same.
        return None


def _in_worker(
    loop: Function | None, watch: Watch, options: Options, handler: bytes | None
) -> Function:
    if handler is not None:
        with contextlib.suppress(Exception):  # The worker may lack what the handler refers to.
            options = dataclasses.replace(options, on_anomaly=pickle.loads(handler))

    def watched_loop(*args: object, **kwargs: object) -> None:
        watch(dataclasses.replace(options, scan="every_op"))  # No backward pass runs here.
        (loop or _TORCHS_LOOP)(*args, **kwargs)

    return watched_loop


@dataclasses.dataclass
class _WorkerLoop:
    """A forked worker calls this, and is watched already. Any other unpickles it."""

    loop: Function
    current_options: Callable[[], Options]
    watch: Watch

    def __call__(self, *args: object, **kwargs: object) -> None:
        self.loop(*args, **kwargs)

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        # A worker trains nothing, and the handler of findings may not be able to travel.
        options = dataclasses.replace(self.current_options(), on_finding="off")
        handler = _pickled_handler(options)
        if callable(options.on_anomaly):  # The worker warns if the handler does not reach it.
            options = dataclasses.replace(options, on_anomaly="warn")
        # torch's own function cannot be pickled while this object has its name.
        loop = None if self.loop is _TORCHS_LOOP else self.loop
        return _in_worker, (loop, self.watch, options, handler)


def patch(current_options: Callable[[], Options], watch: Watch) -> Patch:
    """``watch`` is called in the worker with what ``current_options`` gave as that was started."""
    return Patch(
        "torch.utils.data._utils.worker",
        "_worker_loop",
        lambda loop: _WorkerLoop(loop, current_options, watch),
        "watching spawned workers",
    )
