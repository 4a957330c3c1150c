"""The commands and programs of the manual run as printed, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, python, write_script

PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
}
BLOCK = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
PROGRAMS = [path.read_text() for path in ROOT.glob("examples/**/*.py")]

# The fragments of Python in the manual take these names for granted.
PRELUDE = """
import torch
import torchblame

model = torch.nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = [torch.ones(3, 4)] * 2
output, reference = torch.ones(2), torch.zeros(2)
"""

KILLED = """
import os, time, torch

history = []
for _ in range(45):
    history.append(torch.ones(1 << 21) + 1)
    time.sleep(0.012)
os.kill(os.getpid(), 9)
"""

# These take minutes and a package index. `tests/packaging/` and the release workflow cover them.
BUILDS = re.compile(r"\./run |(uv )?pip ")


def blocks_of(language):
    return [
        (page, text)
        for page, markdown in PAGES.items()
        for each, text in BLOCK.findall(markdown)
        if each == language
    ]


def commands():
    """Those of a page on C++ build on each other, and each other one stands alone."""
    found = {}
    for page, text in blocks_of("sh"):
        for command in [text] if "cmake" in text else text.splitlines():
            if command and not BUILDS.match(command):
                found.setdefault(command.partition("  #")[0].strip(), page)
    return [pytest.param(page, command, id=command[:60]) for command, page in found.items()]


@pytest.mark.parametrize(("page", "command"), commands())
def test_each_command_shows_a_report(page, command, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "examples/overflow.py", tmp_path / "train.py")
    if "--show" in command:
        python("-m", "torchblame", "--report", "report.json", "train.py", cwd=tmp_path)
    if "--last" in command:
        write_script(tmp_path, KILLED)
        python("-m", "torchblame", "train.py", cwd=tmp_path)
    for language, text in BLOCK.findall(PAGES[page]):
        if language in ("cmake", "cpp"):
            (tmp_path / text.split()[1]).write_text(text)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", command],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    assert re.search(r"\d+ \| .*\n.*\| +\^+", done.stdout), done.stdout
    assert done.returncode == (0 if re.search("--show|--last| warn | pdb ", command) else 1)
    assert "--report" not in command or (tmp_path / "report.json").exists()


@pytest.mark.parametrize(
    ("page", "source"),
    [
        pytest.param(page, source, id=f"{page}-{source.split()[0]}")
        for page, source in blocks_of("python")
        if not any(source in program for program in PROGRAMS)  # `test_reports.py` runs those.
    ],
)
def test_each_fragment_runs_or_fails_as_its_page_shows(page, source, tmp_path):
    done = python(write_script(tmp_path, PRELUDE + source), cwd=tmp_path)
    shown = re.match(r"```\n\n```\n(.*)", PAGES[page].partition(source)[2])
    assert done.returncode == (1 if shown else 0), done.stderr
    assert not shown or shown[1] in done.stderr


def test_each_use_of_run_names_one_of_its_commands():
    usage = subprocess.check_output([ROOT / "run", "--help"], text=True)
    used = {name for text in PAGES.values() for name in re.findall(r"\./run ([a-z-]+)", text)}
    assert used == set(re.findall(r"(?m)^  ([a-z-]+)  ", usage))


def anchors_of(path):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", path.read_text()))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\(([^)]+)\)", BLOCK.sub("", PAGES[page])):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


def test_the_readme_leads_to_every_page():
    assert [page for page in PAGES if f"]({page})" not in PAGES["README.md"]] == ["README.md"]
