import threading

import pytest
import torch

import torchblame
from support import failure_of, mark_at, python
from torchblame import AnomalyError


def bad_backward():
    torch.zeros(1, requires_grad=True).sqrt().sum().backward()


def raises_alarm():
    try:
        bad_backward()
    except AnomalyError:
        return True
    return False


def test_silent_outside_and_nested_scopes_restore_options():
    assert not raises_alarm()
    with torchblame.detect_anomaly():
        with torchblame.detect_anomaly(check_nan=False):
            assert not raises_alarm()
            assert torchblame.trace_of(torch.ones(1, requires_grad=True) * 2)
        assert raises_alarm()
    assert not raises_alarm()


def test_scopes_close_in_any_order_and_from_any_thread():
    old, new = torchblame.detect_anomaly(), torchblame.detect_anomaly(check_nan=False)
    opener = threading.Thread(target=old.__enter__)
    opener.start()
    opener.join()
    assert raises_alarm()
    new.__enter__()
    old.__exit__(None, None, None)
    assert not raises_alarm() and torchblame.trace_of(torch.ones(1, requires_grad=True) * 2)
    new.__exit__(None, None, None)
    assert torchblame.trace_of(torch.ones(1, requires_grad=True) * 2) is None


def test_decorator_covers_recursion_and_generators():
    @torchblame.detect_anomaly()
    def recurse(depth):
        return (depth == 0 or recurse(depth - 1)) and raises_alarm()

    @torchblame.detect_anomaly()
    def generate():
        yield raises_alarm()

    assert recurse(2) and list(generate()) == [True] and not raises_alarm()


def test_set_detect_anomaly_as_function_and_as_block():
    torchblame.set_detect_anomaly(True)
    try:
        with torchblame.set_detect_anomaly(False):
            assert not raises_alarm()
        assert raises_alarm()
        torchblame.set_detect_anomaly(True)
    finally:
        torchblame.set_detect_anomaly(False)
    with torchblame.set_detect_anomaly(True):
        assert raises_alarm()
    assert not raises_alarm()


def test_torchs_switch_neither_stops_watching_nor_sees_it():
    def program():
        assert not torch.is_anomaly_enabled()
        with torch.autograd.set_detect_anomaly(False):
            root = torch.zeros(1, requires_grad=True).sqrt()  # <- blame
            root.sum().backward()

    assert mark_at(failure_of(program, raises=AnomalyError)["blame"]) == "blame"


def test_torchs_own_mode_works_as_before_afterwards():
    with torchblame.detect_anomaly():
        torch.autograd.set_detect_anomaly(True)
        old = torch.zeros(1, requires_grad=True).pow(2).sqrt()
    try:
        assert torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()
        for result in (old, torch.zeros(1, requires_grad=True).pow(2).sqrt()):
            with (
                pytest.warns(UserWarning, match=r"(?s)Error detected in PowBackward0.*\.pow\(2\)"),
                pytest.raises(RuntimeError, match="returned nan values") as caught,
            ):
                result.sum().backward()
            assert torchblame.report_of(caught.value) is None
    finally:
        torch.autograd.set_detect_anomaly(False)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"on_anomaly": "stop"}, ValueError, '"raise", "warn" or a callable'),
        ({"max_skips": -1}, ValueError, "must not be negative"),
        ({"max_skips": 1.5}, TypeError, "must be an int"),
        ({"check_nan": print}, TypeError, r"@detect_anomaly\(\)"),
    ],
)
def test_bad_options_name_the_cause(options, error, text):
    with pytest.raises(error, match=text):
        torchblame.detect_anomaly(**options)


def test_import_alone_installs_nothing():
    done = python("-c", """
import sys, torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
state = lambda: (
    torch.autograd.Variable._execution_engine, torch.set_anomaly_enabled, len(hooks),
    torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect"), [*sys.meta_path])
before = state()
from torchblame import *
assert state() == before and "torch._dynamo" not in sys.modules
""")  # fmt: skip
    assert done.returncode == 0, done.stderr
