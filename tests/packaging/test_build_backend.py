"""What a build from source says and decides before it compiles."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from support import ROOT, python

TOOLS = ROOT / "tools"


@pytest.fixture(autouse=True)
def importable_tools(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)


def requirements_of_build(settings=None, **env):
    hook = f"import build_backend as b; print(b.get_requires_for_build_wheel({settings!r}))"
    return python("-c", hook, cwd=ROOT, env={"PYTHONPATH": str(TOOLS), **env})


def test_a_missing_compiler_gets_one_line():
    done = requirements_of_build(PATH="", CXX="")
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert done.stderr.startswith("torchblame: building from source needs a C++ compiler; ")


@pytest.mark.parametrize(
    ("release", "command"),
    [
        ({"ID": "ubuntu", "ID_LIKE": "debian"}, "run: apt-get install python3.{}-dev"),
        ({"ID": "rocky", "ID_LIKE": "rhel centos fedora"}, "run: dnf install python3.{}-devel"),
        ({"ID": "other"}, "on Debian that is: apt-get install python3.{}-dev"),
    ],
)
def test_missing_headers_name_the_package_of_this_system(monkeypatch, tmp_path, release, command):
    import prerequisites

    assert prerequisites.missing() is None
    monkeypatch.setattr("platform.freedesktop_os_release", lambda: release)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert prerequisites.missing().endswith("headers; " + command.format(sys.version_info.minor))


@pytest.mark.parametrize(("has_headers", "says"), [(False, "no torch with"), (True, "has 2.4.0")])
def test_a_torch_that_cannot_be_used_gets_one_line(tmp_path, has_headers, says):
    (tmp_path / "version.py").write_text("__version__ = '2.4.0'")
    if has_headers:
        (tmp_path / "include/ATen").mkdir(parents=True)
    done = requirements_of_build({"cmake.define.TORCHBLAME_TORCH_DIR": str(tmp_path)})
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and says in done.stderr


def test_no_torch_is_fetched_for_the_build_if_there_is_one():
    done = requirements_of_build()
    assert done.returncode == 0 and "torch" not in done.stdout


@pytest.mark.parametrize(
    "version", ["2.11.0a0+1a2b3c4.nv26.01", "2.13.0+cpu", "2.17.0.dev20270101"]
)
def test_installing_never_replaces_the_torch_that_was_found(monkeypatch, tmp_path, version):
    import target_torch

    (tmp_path / "version.py").write_text(f"__version__ = {version!r}")
    monkeypatch.setattr(target_torch, "find", lambda: str(tmp_path))
    (required,) = target_torch.dynamic_metadata("dependencies", {})
    allowed = Requirement(required).specifier
    assert version in allowed and "2.15.1" in allowed and "2.10.0" not in allowed


@pytest.mark.parametrize("named_by", ["--python", "VIRTUAL_ENV"])
def test_a_build_that_uv_isolates_finds_the_targets_torch(tmp_path, named_by):
    shutil.copytree(ROOT / "cmake", tmp_path / "cmake")
    shutil.copytree(TOOLS, tmp_path / "tools")
    (tmp_path / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "probe"\nbackend-path = ["tools"]'
    )
    (tmp_path / "tools/probe.py").write_text(
        "import target_torch\nraise SystemExit(f'found {target_torch.find()}')"
    )
    flags = ["--python", sys.executable] if named_by == "--python" else []
    uv = Path(sys.executable).with_name("uv")
    done = subprocess.run(
        [uv, "pip", "install", "--offline", "--no-cache", *flags, tmp_path],
        env={"PATH": os.defpath} | ({} if flags else {"VIRTUAL_ENV": sys.prefix}),
        capture_output=True,
        text=True,
    )
    assert f"found {Path(torch.__file__).parent}" in " ".join(done.stderr.split())


def test_progress_reaches_the_terminal_while_the_output_is_hidden(tmp_path):
    program = (
        "import progress, subprocess\n"
        "with progress.shown(): subprocess.run(['echo', '[3/14] Building CXX object a.o'])"
    )
    log = tmp_path / "log"
    command = ["sh", "-c", '"$0" -c "$1" >"$2" 2>&1', sys.executable, program, str(log)]
    spawn = f"import pty; pty.spawn({command!r})"
    done = python("-c", spawn, cwd=TOOLS, input="")
    assert "torchblame: 3/14 built, after " in done.stdout
    assert log.read_text() == "[3/14] Building CXX object a.o\n"


def test_dist_refuses_what_is_no_release():
    done = python(TOOLS / "dist.py", "2.13")
    assert done.returncode == 2 and "expected a release such as 2.13.0" in done.stderr
