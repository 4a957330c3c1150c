"""The ways to watch a step: ours, and the peers'."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from loads import Load
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchblame

Step = Callable[[], object]
Mode = Callable[[Load], contextlib.AbstractContextManager[Step]]


def _within(make_context: Callable[[], Any]) -> Mode:
    @contextlib.contextmanager
    def mode(load: Load) -> Iterator[Step]:
        with warnings.catch_warnings(action="ignore"), make_context():
            yield load.step

    return mode


class _FiniteMode(TorchDispatchMode):
    """What anyone can write in Python: test each op's results."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() and not op.is_view:
                bool((tensor._values() if tensor.is_sparse else tensor).isfinite().all())
        return result


@contextlib.contextmanager
def _hugging_face(load: Load) -> Iterator[Step]:
    from transformers.debug_utils import DebugUnderflowOverflow

    DebugUnderflowOverflow(load.model)
    yield load.step
    for module in load.model.modules():
        module._forward_hooks.clear()


@contextlib.contextmanager
def _at_backward(load: Load) -> Iterator[Step]:
    with torchblame.detect_anomaly(scan="at_backward"):
        for _ in range(2):  # Every op is scanned until a process has called backward twice.
            torch.ones((), requires_grad=True).backward()
        yield load.step


@contextlib.contextmanager
def with_record(load: Load) -> Iterator[Step]:
    """This adds what the command line does for deaths, which lasts until the process ends."""
    with torchblame.detect_anomaly(), mock.patch.dict(os.environ):
        from torchblame._launch.recording import Recording
        from torchblame._launch.settings import begin_run

        Recording(begin_run({}, "", is_own_command=False), print).begin()
        yield load.step


@contextlib.contextmanager
def as_rank(load: Load) -> Iterator[Step]:
    """This adds what the command line does for hangs, in a process that has its record."""
    from torchblame._extension import C
    from torchblame._launch.stalls import Stalls

    group: Any = torch.distributed.group.WORLD
    with torchblame.detect_anomaly():
        Stalls(None, print, print).join(None, group.rank(), group.size())
        C.record_group(group.group_name, "[0, 1]", group.size(), group.rank(), 1800)
        yield load.step


unwatched = _within(contextlib.nullcontext)

MODES: dict[str, Mode] = {
    "control": unwatched,
    "traces": _within(lambda: torchblame.detect_anomaly(check_nan=False)),
    "full": _within(torchblame.detect_anomaly),
    "at_backward": _at_backward,
    "step": lambda load: contextlib.nullcontext(torchblame.step(load.model)(load.step)),
    "replay": lambda load: contextlib.nullcontext(torchblame.replay(load.step)),
    "stock": _within(torch.autograd.detect_anomaly),
    "stock-traces": _within(lambda: torch.autograd.detect_anomaly(check_nan=False)),
    "dispatch": _within(_FiniteMode),
    "hf": _hugging_face,
}
without_findings = _within(lambda: torchblame.detect_anomaly(on_finding="off"))
PEERS = ("stock", "stock-traces", "dispatch", "hf")
