"""What a step costs, in the things that the stub can count."""

import json
import os

import pytest

from support import ROOT, python
from support.gpu import needs_stub

pytestmark = needs_stub


@pytest.fixture(scope="module")
def counts():
    paths = os.pathsep.join(map(str, (ROOT / "tests", ROOT / "benchmarks")))
    done = python("-m", "cuda_stub.counts", "--json", env={"PYTHONPATH": paths})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "load", ["GPT-2 small, foreach AdamW", "GPT-2 small, fused AdamW", "GPT-2 small, FSDP2"]
)
def test_a_step_of_gpt2(counts, load):
    watched, unwatched = counts[load]["at_backward"], counts[load]["unwatched"]
    assert watched["torch_launches"] == unwatched["torch_launches"]
    assert watched["our_launches"] <= 0.1 * unwatched["torch_launches"]
    assert 0 < watched["bytes_read"] <= 2e9
    assert (watched["our_waits"], watched["torch_waits"]) == (1, unwatched["torch_waits"])
    assert watched["peak_bytes"] == unwatched["peak_bytes"]


def test_micro_batches_share_one_wait(counts):
    assert counts["MLP, 8 micro-batches"]["at_backward"]["our_waits"] == 1


def test_every_op_launches_at_most_once_for_each_op(counts):
    for load in counts.values():
        assert load["every_op"]["our_launches"] <= 1.1 * load["unwatched"]["torch_launches"]
