"""A stored report opens without torch, and without a binary for any torch."""

import shutil
from pathlib import Path

import pytest

import torchblame
from support import ROOT, python

REPORTS = ROOT / "tests/released/reports"


@pytest.fixture
def laptop(tmp_path):
    """Runs Python where it finds the package without its binaries, and no other package."""
    package = Path(torchblame.__file__).parent
    shutil.copytree(package, tmp_path / "torchblame", ignore=shutil.ignore_patterns("_binaries"))
    assert "No module named 'torch'" in python("-S", "-c", "import torch", cwd=tmp_path).stderr
    return lambda *arguments: python("-S", *arguments, cwd=tmp_path)


def test_show(laptop):
    for report in REPORTS.glob("*.json"):
        done = laptop("-m", "torchblame", "--show", report)
        assert done.stdout == report.with_suffix(".txt").read_text(encoding="utf-8"), done.stderr
    assert '"name": "check"' in laptop(
        "-m", "torchblame", "--format", "lint", "--show", REPORTS / "check.json"
    ).stdout  # fmt: skip


def test_the_class_report(laptop):
    load = f"json.load(open({str(REPORTS / 'inplace.json')!r}))"
    done = laptop("-c", f"import json, torchblame; print(torchblame.Report.from_dict({load}))")
    assert done.stdout == (REPORTS / "inplace.txt").read_text(encoding="utf-8"), done.stderr


def test_a_program_that_needs_torch_gets_only_its_own_error(laptop):
    done = laptop("-m", "torchblame", ROOT / "examples/overflow.py")
    assert done.returncode == 1 and done.stderr.count("No module named 'torch'") == 1
