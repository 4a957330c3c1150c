"""Notebooks, pytest, lintrunner and the manual."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python, run_watched
from torchblame import Report
from torchblame._util.options import FINDING_CODES

EXAMPLES = ROOT / "examples"


def test_a_real_kernel_shows_cell_source_until_it_is_unloaded():
    from jupyter_client.manager import start_new_kernel

    def error_of(cell):
        reply = client.execute(cell, reply=True, timeout=120)["content"]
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


def without_line_numbers_of_torch(text):
    return re.sub(r"(torch/[\w/]+\.py):\d+|\d+ torch frames?|rank \d", r"\1", text)


@pytest.mark.parametrize(
    ("example", "page"),
    [
        ("overflow.py", "README.md"),
        ("float64_features.py", "docs/errors/exception.md"),
        *(
            (f"errors/{path.name}", f"docs/errors/{path.stem}.md")
            for path in sorted(EXAMPLES.glob("errors/*.py"))
        ),
        *((f"findings/{code.replace('-', '_')}.py", "docs/findings.md") for code in FINDING_CODES),
    ],
)
def test_the_manual_shows_real_reports(example, page, tmp_path):
    _, report = run_watched(EXAMPLES / example, launcher=["--on-finding", "raise"], cwd=tmp_path)
    text = str(Report.from_dict(report))
    assert without_line_numbers_of_torch(text) in without_line_numbers_of_torch(
        (ROOT / page).read_text()
    )


def test_the_manual_shows_a_real_report_on_memory(tmp_path):
    def without_figures(text):
        """How far the example gets, and what else is alive then, depends on the allocator."""
        return re.sub(r"(?m)^ +[\d.]+ \wiB  (?!losses).*\n|[\d.]+ (?=\wiB|tensors)", "", text)

    _, report = run_watched(EXAMPLES / "pile_up.py", cwd=tmp_path)
    page = (ROOT / "docs/errors/out_of_memory.md").read_text()
    assert without_figures(str(Report.from_dict(report))) in without_figures(page)
