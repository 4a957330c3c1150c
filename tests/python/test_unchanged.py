"""Watching changes no result, and survives whatever else the process does."""

import os
import random
import textwrap

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchblame
from support import python

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLED_OPS = None if os.environ.get("TORCHBLAME_ALL_OPS") else 60


def outcome(op, dtype):
    """The bytes of the op's results and gradients on its samples, or the errors that it gives."""
    torch.manual_seed(0)
    seen = []
    samples = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd)
    for _, sample in zip(range(4), samples, strict=False):
        arguments = (sample.input, sample.args, sample.kwargs)
        leaves = [t for t in tree_leaves(arguments) if torch.is_tensor(t) and t.requires_grad]
        try:
            torch.manual_seed(0)
            results = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
            roots = [t for t in results if torch.is_tensor(t) and t.requires_grad]
            if roots and leaves:
                ones = [torch.ones_like(root) for root in roots]
                results += torch.autograd.grad(roots, leaves, ones, allow_unused=True)
        except Exception as error:
            results = [type(error)]
        for result in results:
            if torch.is_tensor(result):
                dense = result.detach().to_dense().resolve_conj().resolve_neg()
                result = (
                    dense.shape,
                    dense.dtype,
                    bytes(dense.clone(memory_format=torch.contiguous_format).untyped_storage()),
                )
            seen.append(repr(result))
    return seen


def test_opinfo_results_are_bitwise_equal():
    from torch.testing._internal.common_methods_invocations import op_db

    # The results of `empty` and its kin are whatever the memory held.
    ops = [op for op in op_db if op.supports_dtype(torch.float32, "cpu") and "empty" not in op.name]
    changed = []
    for op in random.Random(0).sample(ops, SAMPLED_OPS or len(ops)):
        plain = outcome(op, torch.float32)
        with torchblame.detect_anomaly(on_anomaly=lambda report: None):
            if outcome(op, torch.float32) != plain:
                changed.append(f"{op.name} {op.variant_test_name}")
    print(len(ops), "ops")
    assert changed == []


PRELUDE = """
import os, signal, sys, threading, time, torch, torchblame
def train(steps=1, model=None):
    model = model or torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softplus())
    optimizer = torch.optim.SGD(model.parameters(), foreach=True)
    for _ in range(steps):
        (model(torch.ones(4)) + torch.tensor([1.0, 0, 1, 1]).log()).softmax(0)[0].backward()
        optimizer.step()
def still_watches():
    try:
        torch.zeros(1, requires_grad=True).sqrt().sum().backward()
    except torchblame.AnomalyError as error:
        return "sqrt at zero" in str(error)
train()
"""

STRESSES = {
    "scopes come and go while threads train": """
        sys.setswitchinterval(1e-5)
        threads = [threading.Thread(target=train, args=(400,)) for _ in range(3)]
        for thread in threads: thread.start()
        while any(thread.is_alive() for thread in threads):
            with torchblame.detect_anomaly(): time.sleep(0.001)
        assert not torch.is_anomaly_enabled()
    """,
    "fork while a thread is watched": """
        import warnings; warnings.simplefilter("ignore")
        torchblame.set_detect_anomaly(True)
        def work():
            while True: torch.zeros(4, requires_grad=True).log() * 2
        threading.Thread(target=work, daemon=True).start()
        for _ in range(25):
            if os.fork() == 0:
                signal.alarm(30)
                os._exit(0 if still_watches() else 1)
            assert os.wait()[1] == 0
        os._exit(0)
    """,
    "exit with a daemon thread inside an op": """
        torchblame.set_detect_anomaly(True)
        entered = threading.Event()
        @torch.library.custom_op("stress::wait", mutates_args=())
        def wait(x: torch.Tensor) -> torch.Tensor:
            entered.set()
            time.sleep(600)
        threading.Thread(target=wait, args=(torch.ones(1),), daemon=True).start()
        entered.wait()
    """,
    "Ctrl-C in backward": """
        with torchblame.detect_anomaly():
            loss = torch.ones(1, requires_grad=True) * 2
            loss.register_hook(lambda grad: signal.raise_signal(signal.SIGINT))
            try:
                loss.backward()
                assert False
            except KeyboardInterrupt as error:
                assert not vars(error)
            assert still_watches()
    """,
    "recursion near the limit": """
        def descend():
            try:
                still_watches()
                descend()
            except RecursionError:
                pass
        sys.setrecursionlimit(120)
        with torchblame.detect_anomaly():
            descend()
            assert still_watches()
    """,
    "beside the profiler, pdb and coverage": """
        import coverage, io, pdb
        with torchblame.detect_anomaly():
            with torch.autograd.profiler.profile(with_stack=True, record_shapes=True):
                assert still_watches()
            commands = io.StringIO("next\\n" * 3 + "continue\\n")
            debugger = pdb.Pdb(stdin=commands, stdout=io.StringIO())
            assert debugger.runcall(still_watches)
            with coverage.Coverage(data_file=None).collect():
                assert still_watches()
    """,
}


@pytest.mark.parametrize("name", STRESSES)
def test_stress(name):
    done = python("-c", PRELUDE + textwrap.dedent(STRESSES[name]))
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
