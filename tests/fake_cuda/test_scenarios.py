import os
import re
import signal
from pathlib import Path

import pytest
import torch

from support import ROOT, python

pytestmark = [
    pytest.mark.skipif(torch.version.cuda is not None, reason="the shim needs a CPU-only torch"),
    pytest.mark.skipif("TORCHBLAME_BUILD" not in os.environ, reason="built by ./run test"),
]

SCRIPT = Path(__file__).with_name("scenarios.py")
SPECIAL = ("exits_with_a_failure_pending", "aborts_in_a_destructor", "a_launch_that_fails")
PLAIN = [
    *(
        name
        for name in re.findall(r"@scenario\ndef (\w+)", SCRIPT.read_text())
        if name not in SPECIAL
    ),
    *(
        f"bad_index_in_{op}"
        for op in (
            "embedding",
            "index",
            "host_index",
            "index_select",
            "gather",
            "scatter",
            "nll_loss",
        )
    ),
]


def run(name, **env):
    return python(SCRIPT, name, env={"PYTHONPATH": str(ROOT / "tests"), **env}, timeout=120)


@pytest.mark.parametrize("name", PLAIN)
def test_scenario(name):
    done = run(name)
    assert done.returncode == 0 and "GPU path" not in done.stderr, done.stdout[-200:] + done.stderr


@pytest.mark.parametrize(
    ("name", "cause"), [("a_launch_that_fails", "cuLaunchKernel"), ("without_nvrtc", "NVRTC")]
)
def test_a_fault_of_ours_warns_once_and_drops_no_check(name, cause):
    done = run(name, **{"WITHOUT_NVRTC": "1"} if cause == "NVRTC" else {})
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("its GPU path has failed") == 1
    assert cause in done.stderr


def test_a_failure_is_not_lost_at_exit():
    done = run("exits_with_a_failure_pending")
    assert done.returncode == 1 and "CheckError: a check failed: never flushed" in done.stderr


def test_a_trap_is_shown_when_the_process_aborts():
    done = run("aborts_in_a_destructor")
    assert done.returncode == -signal.SIGABRT
    assert re.search(
        r'"before the abort" failed on cuda:0: .*\n  .*scenarios.py:\d+', done.stderr
    ), done.stderr
