"""The checks that `./run lint` makes of the layers must fail when a rule is broken."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python


@pytest.fixture
def tree(tmp_path):
    for name in ("anomaly", "bindings", "cuda_assert", "docs", "exceptions", "include"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    return tmp_path


def check_cpp(tree):
    return python(ROOT / "tools/check_layers.py", cwd=tree)


def check_python(tree):
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    env = {**os.environ, "PYTHONPATH": "bindings", "COLUMNS": "200"}
    return subprocess.run(command, cwd=tree, env=env, capture_output=True, text=True)


def append(path, line):
    with path.open("a") as file:
        file.write(f"\n{line}\n")


def test_the_tree_as_it_is_passes(tree):
    for done in (check_cpp(tree), check_python(tree)):
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("file", "line", "says"),
    [
        ("anomaly/ops/call.h", '#include "anomaly/session/scope.h"', "in no lower layer"),
        ("anomaly/nonfinite/origin.cpp", '#include "anomaly/nonfinite/marks.h"', "each other"),
        (
            "bindings/module/checks.cpp",
            '#include "cuda_assert/runtime/launch.h"',
            "only Accelerator",
        ),
        ("anomaly/ops/call.h", "#include <Python.h>", "only bindings may know Python"),
        ("exceptions/report/facts.h", "#include <ATen/ATen.h>", "must need no torch"),
        ("anomaly/stray.cpp", "", "not among the layers"),
        ("anomaly/ops/call.h", "const Locked<Marks> ledger;", "Marks has several owners"),
        ("anomaly/ops/call.h", "per_thread<Novel>();", "Novel is missing from the table"),
        ("anomaly/ops/call.h", "extern int calls;", "shares a variable"),
    ],
)
def test_a_broken_rule_of_the_cpp_is_named(tree, file, line, says):
    append(tree / file, line)
    done = check_cpp(tree)
    assert done.returncode == 1 and says in done.stderr


@pytest.mark.parametrize(
    ("file", "module", "contract"),
    [
        ("_util/imports.py", "_api.trace", "Each layer uses only those below it"),
        ("_introspect/modules.py", "_introspect.frames", "No two files use each other"),
    ],
)
def test_a_broken_rule_of_the_python_is_named_even_inside_a_function(tree, file, module, contract):
    append(tree / "bindings/torchblame" / file, f"def late():\n    import torchblame.{module}")
    done = check_python(tree)
    assert done.returncode == 1 and f"{contract} BROKEN" in done.stdout


def test_one_file_alone_loads_the_binary():
    package = ROOT / "bindings/torchblame"
    loading = ("from torchblame import _C", "torchblame._C")
    files = [path for path in package.rglob("*.py") if any(map(path.read_text().count, loading))]
    assert files == [package / "_extension.py"]
