"""Notebooks, pytest and lintrunner."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from support import ROOT, python

EXAMPLES = ROOT / "examples"


def test_a_real_kernel_shows_cell_source_until_it_is_unloaded():
    from jupyter_client.manager import start_new_kernel

    def error_of(cell):
        reply = client.execute(cell, stop_on_error=False, reply=True, timeout=120)["content"]
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(reply.get("traceback", [])))

    manager, client = start_new_kernel(kernel_name="python3")
    try:
        alarm = error_of((EXAMPLES / "notebook.ipy").read_text())
        assert "in cell In[1]" in alarm and "| length = weight.square().sum().sqrt()" in alarm
        assert "torchblame: RuntimeError from add" in error_of("torch.ones(2) + torch.ones(3)")
        assert error_of("%unload_ext torchblame\nweight.sqrt().sum().backward()") == ""
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_pytest_adds_the_report_only_when_asked(tmp_path):
    shutil.copy(EXAMPLES / "with_pytest.py", tmp_path)
    assert (
        "the gradient of sqrt at zero"
        in python("-m", "pytest", "--torchblame", "with_pytest.py", cwd=tmp_path).stdout
    )
    (tmp_path / "test_light.py").write_text(
        "import sys\n"
        "def test(): assert 'torchblame._pytest' in sys.modules and 'torch' not in sys.modules"
    )
    assert python("-m", "pytest", "test_light.py", cwd=tmp_path).returncode == 0


def test_the_real_lintrunner_reads_our_lines(tmp_path):
    for name in (".lintrunner.toml", "overflow.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    lintrunner = Path(sys.executable).with_name("lintrunner")
    done = subprocess.run(
        [lintrunner, "--data-path", tmp_path / "data", "--output", "json", "overflow.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        env={"PATH": f"{lintrunner.parent}:/usr/bin:/bin"},
    )
    error = next(
        each for each in map(json.loads, done.stdout.splitlines()) if each["severity"] == "error"
    )
    assert (error["name"], error["line"]) == ("non_finite", 13), done.stdout
    assert (EXAMPLES / ".lintrunner.toml").read_text() in (
        ROOT / "docs/integrations.md"
    ).read_text()
