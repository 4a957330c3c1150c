"""Recovery and findings agree on whether a program tests a number that has left torch."""

import gc
import runpy
import sys

import pytest

import torchblame
from support import write_script
from support.findings import findings_of

HEAD = """
import math
import numpy as np
import torch
import checks
from checks import is_usable as is_fine

LIMIT, best, other = 1e4, 1.0, 1.0

def is_usable(value):
    return math.isfinite(value)

def nanogpt_log(value):
    return value

def loss_of(step):
    loss = (torch.ones((), requires_grad=True) - 2 * (step == 2)).sqrt()
    if calls_backward:
        loss.backward()
    return loss

def number_of(step):
    return loss_of(step).item()

for step in range(3):
"""
CHECKS = "import math\ndef is_usable(value):\n    return not math.isnan(value)\n"
TESTS = [
    "if not is_usable(number_of(step)): break",
    "if not is_fine(number_of(step)): break",
    "if not checks.is_usable(value=number_of(step)): break",
    "if math.isnan(loss_of(step).detach()): break",
    "if not np.isfinite(loss_of(step).detach().numpy()): break",
    "if not number_of(step) < 1e4: break",
    "if not (0 <= abs(number_of(step)) < 9 * best): continue",
    "if number_of(step) < LIMIT: other += 1",
    "if (value := number_of(step)) and value != value: break",
    "np.nanmean([1.0, number_of(step)])",
]
NO_TESTS = [
    "print(number_of(step))",
    "nanogpt_log(number_of(step))",
    "print(number_of(step), math.isnan(other))",
    "if math.isinf(number_of(step)): break",
    "if number_of(step) < 1e-3: break",
    "if number_of(step) > 1e4: break",
    "if number_of(step) < best: other += 1",
    "score = number_of(step)\n    if not score <= best: break\n    best = score",
]


@pytest.fixture(scope="module", autouse=True)
def without_earlier_optimizers():
    """A loop that reads its loss is forgiven more if there is an optimizer."""
    gc.collect()


@pytest.mark.parametrize("line", TESTS + NO_TESTS)
def test_both_give_the_same_answer(line, tmp_path, monkeypatch):
    script = str(write_script(tmp_path, f"{HEAD}    {line}\n"))
    write_script(tmp_path, CHECKS, "checks.py")
    monkeypatch.syspath_prepend(tmp_path)
    alarms = []
    try:
        with torchblame.detect_anomaly(max_skips="auto", on_anomaly=alarms.append):
            runpy.run_path(script, {"calls_backward": True})
        found = findings_of(runpy.run_path, script, {"calls_backward": False})
    finally:
        sys.modules.pop("checks", None)
    assert (len(alarms), len(found)) == ((0, 0) if line in TESTS else (1, 1))


@pytest.mark.parametrize(
    ("line", "is_test"),
    [
        ("if math.isinf(value): pass", True),
        ("if value > 1e4: raise SystemExit", True),
        ("if value == float('inf'): pass", True),
        ("if value > other: pass", False),
    ],
)
def test_an_inf_has_tests_of_its_own(line, is_test, tmp_path):
    script = write_script(tmp_path, f"""
        import math, torch
        loss = torch.ones((), requires_grad=True) / 0
        loss.backward()
        value, other = loss.item(), 1.0
        try:
            {line}
        except SystemExit:
            pass
    """)  # fmt: skip
    alarms = []
    with torchblame.detect_anomaly(max_skips="auto", on_anomaly=alarms.append):
        runpy.run_path(str(script))
    assert len(alarms) == (0 if is_test else 1)


@pytest.mark.parametrize(("function", "count"), [("math.isnan", 0), ("print", 1)])
def test_without_source_the_names_in_the_code_tell(function, count):
    source = "import math, torch\nloss = (-torch.ones((), requires_grad=True)).sqrt()\n"
    alarms = []
    with torchblame.detect_anomaly(max_skips="auto", on_anomaly=alarms.append):
        exec(f"{source}loss.backward()\n{function}(loss.item())", {})
    assert len(alarms) == count
