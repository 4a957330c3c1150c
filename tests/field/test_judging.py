"""Shows that each check of the field runner can fail. None of this needs the libraries."""

import signal
from dataclasses import replace

import pytest
from field import run
from field.judging import Outcome, baseline_faults, harms

HEALTHY = Outcome(
    status=0,
    timed_out=False,
    stdout="losses [0.5, 0.25]\nweights 1f\n",
    stderr="",
    reports=(),
    own_errors=(),
    peak_mb=400.0,
    cpu_seconds=10.0,
    work_seconds=2.0,
)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"peak_mb": 450.0},
        {"cpu_seconds": 100.0},
        {"stderr": "/home/me/torchblame/drivers/a.py:3: UserWarning: a library is deprecated\n"},
        {"stderr": "/site-packages/torchblame/_launch/run.py:3: UserWarning: from a library\n"},
    ],
)
def test_a_harmless_run_passes(change):
    assert harms(HEALTHY, replace(HEALTHY, **change)) == []


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"status": 1}, "exited with 1"),
        ({"status": -signal.SIGSEGV}, "died of signal 11"),
        ({"timed_out": True}, "timed out"),
        ({"stdout": "losses [0.5, 0.25]\nweights 2f\n"}, "stdout differs at line 2"),
        ({"stdout": ""}, "stdout differs at line 1"),
        ({"stdout": HEALTHY.stdout + "\n"}, "stdout differs at line 3"),
        ({"reports": ("report.rank1.json",)}, "wrote report.rank1.json"),
        ({"stderr": "noise\ntorchblame: a weight does not learn\n"}, "said: torchblame: a weight"),
        ({"stderr": "WARNING:torchblame:a weight does not learn"}, "said: "),
        ({"stderr": "[12:00][torchblame][WARNING] - a weight does not learn"}, "said: "),
        ({"stderr": "[rank1]: torchblame.AnomalyError: the loss is NaN"}, "said: "),
        ({"own_errors": ("bad cast", "bad cast")}, "swallowed: bad cast"),
        ({"peak_mb": 451.0}, "peak of 451 MB is over 450 MB"),
    ],
)
def test_each_kind_of_harm_fails(change, reason):
    (found,) = harms(HEALTHY, replace(HEALTHY, **change))
    assert found.startswith(reason)


@pytest.mark.parametrize("change", [{"status": 1}, {"timed_out": True}, {"stdout": "\n"}])
def test_a_driver_that_is_broken_alike_in_all_runs_fails(change):
    broken = replace(HEALTHY, **change)
    assert baseline_faults(broken)
    assert run.failures(run.Trial("driver", broken, dict.fromkeys(run.SCANS, broken)))


def test_a_row_gives_the_figures_of_both_scans():
    slow = replace(HEALTHY, peak_mb=412.0, cpu_seconds=11.0, work_seconds=3.0)
    trial = run.Trial("driver", HEALTHY, {"every_op": slow, "at_backward": HEALTHY})
    assert run.row(trial) == "| driver | 400 | +12 / +0 | 1.10 / 1.00 | 1.50 / 1.00 | ok |"


@pytest.mark.parametrize(
    ("status", "expected", "last_line"),
    [(0, 0, "1 passed, 0 failed"), (3, 1, "0 passed, 1 failed")],
)
def test_harm_under_one_scan_fails_the_command(monkeypatch, capsys, status, expected, last_line):
    watched = {"every_op": HEALTHY, "at_backward": replace(HEALTHY, status=status)}
    monkeypatch.setattr(run, "try_driver", lambda name: run.Trial(name, HEALTHY, watched))
    assert run.main(["trl_sft"]) == expected
    assert capsys.readouterr().out.splitlines()[-1] == last_line


def test_an_unknown_name_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        run.main(["trl_sft", "trl_ppo"])
    assert "no driver is named trl_ppo; choose from" in capsys.readouterr().err
