"""``TORCHBLAME=1`` watches a command that cannot be changed."""

import json

import pytest

from support import mark_at, python, write_script

FAULTY = """
import torch
weight = torch.nn.Parameter(torch.zeros(2))
optimizer = torch.optim.SGD([weight], lr=0.1)
loss = weight.sqrt().sum()  # <- blame
loss.backward()
optimizer.step()
print("went on")
"""
RAISING = "import torch\ntorch.ones(2) + torch.ones(3)  # <- blame\n"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "scratch").mkdir()

    def run(source, options="--report 'the report.json'", switch="1", launcher=()):
        env = {"TORCHBLAME": switch, "TORCHBLAME_OPTIONS": options}
        env["TMPDIR"] = str(tmp_path / "scratch")
        done = python(*launcher, write_script(tmp_path, source), cwd=tmp_path, env=env)
        assert not list(tmp_path.glob("scratch/torchblame-*"))
        report = tmp_path / "the report.json"
        return done, json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.mark.parametrize(
    "source", [FAULTY, RAISING, FAULTY.partition("optimizer.step")[0]], ids=["nan", "error", "held"]
)
def test_it_fails_as_under_the_command_line(run, source):
    done, report = run(source)
    expected, same = run(
        source, switch="0", launcher=["-m", "torchblame", "--report=the report.json"]
    )
    assert (done.returncode, done.stdout, done.stderr) == (1, "", expected.stderr)
    assert mark_at(report["blame"]) == "blame" and report == same


def test_it_needs_no_options(run):
    done, _ = run(FAULTY, options="")
    assert done.returncode == 1 and "the gradient of sqrt at zero" in done.stderr


def test_the_options_take_effect(run):
    done, report = run(FAULTY, "--on-anomaly warn --report 'the report.json'")
    assert (done.returncode, done.stdout, report) == (0, "went on\n", None)
    assert "AnomalyWarning" in done.stderr


def test_a_command_line_of_its_own_wins(run):
    done, _ = run(FAULTY, "--on-anomaly warn", launcher=["-m", "torchblame"])
    assert done.returncode == 1 and done.stderr.count("# <- blame") == 1


@pytest.mark.parametrize("switch", ["0", ""])
def test_it_can_be_switched_off(run, switch):
    done, _ = run(FAULTY, switch=switch)
    assert (done.returncode, done.stdout, done.stderr) == (0, "went on\n", "")


def test_a_switch_that_means_nothing_gets_one_line(run):
    child = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import torch'])"
    done, _ = run(FAULTY + child, switch="--scan")
    assert (done.returncode, done.stdout) == (0, "went on\n")
    assert done.stderr == "torchblame: not watching: TORCHBLAME must be 1 or 0, got '--scan'\n"


def test_the_report_may_go_to_a_folder_at_home_that_is_yet_to_be_made(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    done, _ = run(RAISING, "--report ~/out/report.json")
    assert done.stderr.startswith("torchblame: --report ~/out/report.json can be written only")
    assert mark_at(json.loads((tmp_path / "out/report.json").read_text())["blame"]) == "blame"


@pytest.mark.parametrize(("switch", "launcher"), [("1", []), ("0", ["-m", "torchblame"])])
def test_pytest_has_nothing_to_warn_of(run, switch, launcher):
    launcher = [*launcher, "-m", "pytest", "-W", "error"]
    done, _ = run("def test_nothing(): pass", switch=switch, launcher=launcher)
    assert done.returncode == 0 and "warning" not in done.stdout, done.stderr


def test_a_process_without_torch_is_left_alone(run):
    show = "import os, sys; print('TORCHBLAME_RUN' in os.environ, 'argparse' in sys.modules)"
    done, _ = run(show, "--wrong")
    assert (done.stdout, done.stderr) == ("False False\n", "")


def test_nothing_is_imported_while_it_is_unset():
    assert python("-c", "import sys; print('torchblame' in sys.modules)").stdout == "False\n"


@pytest.mark.parametrize(
    "first",
    [
        *(f"from torchblame import {name}" for name in ("step", "check", "replay", "trace_of")),
        *(f"from torchblame import {name}" for name in ("detect_anomaly", "predicate", "Report")),
        *(f"import torchblame.{name}" for name in ("debug", "export")),
    ],
)
def test_torchblame_itself_may_be_what_imports_torch(run, first):
    done, report = run(f"{first}\n{RAISING}")
    assert "not watching" not in done.stderr and mark_at(report["blame"]) == "blame"


def test_torchblame_may_import_torch_under_the_command_line_too(run):
    launcher = ["-m", "torchblame", "--report", "the report.json"]
    _, report = run(f"from torchblame import step\n{RAISING}", switch="0", launcher=launcher)
    assert mark_at(report["blame"]) == "blame"


def test_a_program_with_a_hook_of_its_own_still_gets_its_report(run):
    hook = "import sys, torch\nsys.excepthook = lambda *_: print('its own hook')\n"
    done, report = run(hook + RAISING)
    assert (done.returncode, done.stdout) == (1, "its own hook\n")
    assert mark_at(report["blame"]) == "blame" and done.stderr.count("torchblame: ") == 1


def test_an_error_that_pytest_has_caught_is_no_failure_of_the_run(run):
    done, report = run(
        "import torch\ndef test(): torch.ones(2) + torch.ones(3)", launcher=["-m", "pytest"]
    )
    assert "1 failed" in done.stdout and (done.stderr, report) == ("", None)


def test_ranks_under_torchrun_share_one_run(run):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    done, report = run(FAULTY, launcher=torchrun)
    assert done.returncode == 1 and mark_at(report["blame"]) == "blame"
    assert done.stderr.count("# <- blame") == 1 and report["blame"]["rank"] is not None
