"""The file of ``--report``, the log beside it, and ``--show`` on that."""

import datetime
import fcntl
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import mark_at, python, write_script
from support.runs import TRAINING, WAYS, run_job
from torchblame import Report
from torchblame._launch.run_log import RunLog

STORED = json.loads(Path(__file__).with_name("report_v1.json").read_text())
EVERYTHING = """
import torch
layer = torch.nn.Linear(2, 1)
errors = layer(torch.ones(4, 2)) - torch.ones(4)  # <- finding
errors.square().mean().backward()
layer.zero_grad()
loss = (layer.bias - 9).sqrt().sum()  # <- forgiven
loss.backward()
if loss.isnan():
    layer.zero_grad()
layer.bias.sum().backward()
torch.ones(2) + torch.ones(3)  # <- exception
"""


def reports_in(folder):
    return sorted(path.name for path in folder.glob("report*.json"))


def show(*arguments, **options):
    return python("-m", "torchblame", "--show", *arguments, **options)


@pytest.mark.parametrize("way", WAYS)
def test_the_log_has_every_report_of_every_restart(way, tmp_path):
    first, job = (run_job(tmp_path, EVERYTHING, way=way) for _ in range(2))
    assert job.events == [(each, each) for each in ("finding", "forgiven", "exception")] * 2
    entry, now = job.log[-1], datetime.datetime.now(datetime.UTC)
    assert (entry["host"], entry["rank"]) == (socket.gethostname(), None)
    assert len({each["process"] for each in job.log}) == 2
    assert 0 < (now - datetime.datetime.fromisoformat(entry["time"])).total_seconds() < 300
    assert entry.items() >= job.report.items() and first.status == job.status == 1
    shown = show(tmp_path / "report.jsonl").stdout
    assert all(str(Report.from_dict(each)) in shown and each["time"] in shown for each in job.log)


@pytest.mark.parametrize("way", WAYS)
def test_a_clean_run_makes_no_file_and_verbose_says_that_it_was_watched(way, tmp_path):
    step = "torch.optim.SGD([torch.ones(1)]).step()"
    job = run_job(tmp_path, TRAINING, "train(3)\n", step, way=way, flags=["--verbose"])
    start, end = job.stderr.splitlines()
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]
    assert start.startswith("torchblame: watching process") and "report.jsonl" in start
    assert "1 optimizer step and 3 backward calls, reported nothing, and had no error" in end


def test_verbose_sums_up_reports_and_our_own_errors(tmp_path, own_errors):
    provoke = "import torch\nfrom torchblame._extension import C\nC.count_own_error('a hook', 'x')"
    end = run_job(tmp_path, provoke, EVERYTHING, flags=["--verbose"]).stderr.splitlines()[-1]
    assert "reported 1 finding, 1 forgiven step, 1 exception" in end
    assert "1 error of its own (the first in a hook: x)" in end and own_errors() == ["a hook: x"]


def test_many_writers_share_a_log_and_a_torn_line_costs_no_other(tmp_path):
    log = RunLog(str(tmp_path / "report.json"))
    log.path.write_text(json.dumps(STORED)[:200])
    large = STORED | {"notes": ["n" * 100_000]}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: log.append("alarm", large), range(32)))
    with log.path.open("a") as file:
        file.write('{"time": "20')
    done = show(log.path)
    assert (done.returncode, done.stdout.count(STORED["message"])) == (0, 32)
    assert [line.split()[2] for line in done.stderr.splitlines()] == ["1", "34"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_opens_the_same_after_an_editor_saved_it(encoding, tmp_path):
    text = (json.dumps(STORED | {"host": "a\x1b[2J"}) + "\n") * 2
    (tmp_path / "saved.jsonl").write_text(text + "\n", encoding=encoding, newline="\r\n")
    done = show(tmp_path / "saved.jsonl")
    assert (done.stdout, done.stderr) == (show("-", input=text).stdout, "")
    assert done.stdout.count("on a\\x1b[2J:") == 2


def test_show_reads_a_report_from_standard_input():
    assert show("-", input=json.dumps(STORED, indent=2)).stdout == f"{Report.from_dict(STORED)}\n"
    assert "cannot show standard input" in show("-", input="").stderr


def test_show_ends_quietly_on_a_closed_pipe(tmp_path):
    (tmp_path / "long.jsonl").write_text((json.dumps(STORED) + "\n") * 1000)
    command = [sys.executable, "-m", "torchblame", "--show", tmp_path / "long.jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("way", WAYS)
def test_earlier_reports_get_other_names(way, tmp_path):
    for number, name in enumerate(["report.json", "report.rank3.json", "report.json"]):
        (tmp_path / name).write_text(json.dumps(STORED | {"message": str(number)}))
        os.utime(tmp_path / name, (86400 * 400, 86400 * 400))
        if number > 0:
            assert run_job(tmp_path, "import torch", way=way).report is None
    kept = {json.loads((tmp_path / name).read_text())["message"] for name in reports_in(tmp_path)}
    assert kept == {"0", "1", "2"} and all(".1971" in name for name in reports_in(tmp_path))


OWN = '{"accuracy": 0.9}'


@pytest.mark.parametrize("is_there_before", [True, False])
@pytest.mark.parametrize("steps", [3, 8], ids=["succeeds", "fails"])
def test_a_file_of_the_programs_own_stays_as_it_is(steps, is_there_before, tmp_path):
    write = f"open('report.json', 'w').write({OWN!r})"
    if is_there_before:
        (tmp_path / "report.json").write_text(OWN)
    job = run_job(tmp_path, "" if is_there_before else write, TRAINING, f"train({steps})")
    assert (tmp_path / "report.json").read_text() == OWN
    others = [tmp_path / name for name in reports_in(tmp_path) if name != "report.json"]
    assert [mark_at(json.loads(path.read_text())["blame"]) for path in others] == [
        "blame"
    ] * job.status
    assert all(str(path) in job.stderr for path in others) and job.status == (steps == 8)


@pytest.mark.parametrize(("ending", "reports"), [("pass", 1), ("open('missing.csv')", 2)])
def test_another_jobs_report_is_neither_lost_nor_taken_for_a_childs(ending, reports, tmp_path):
    other = write_script(tmp_path, TRAINING + "train()", "other.py")
    job = run_job(tmp_path, f"""
        import os, subprocess, sys, torch
        outside = {{key: value for key, value in os.environ.items() if key != "TORCHBLAME_RUN"}}
        command = [sys.executable, "-m", "torchblame", "--report", "report.json", {str(other)!r}]
        subprocess.run(command, env=outside, capture_output=True)
        {ending}
    """)  # fmt: skip
    kinds = [json.loads((tmp_path / name).read_text())["kind"] for name in reports_in(tmp_path)]
    assert kinds == ["non_finite", "exception"][:reports] and "child" not in job.stderr


FAILING_CHILD = """
child = __import__("multiprocessing").get_context("fork").Process(target=train)
child.start(), child.join()
"""


@pytest.mark.parametrize("way", WAYS)
def test_the_failure_of_a_child_that_the_program_outlives_is_set_aside(way, tmp_path):
    job = run_job(tmp_path, TRAINING, FAILING_CHILD, way=way)
    assert (job.status, job.report, job.times_shown, len(reports_in(tmp_path))) == (0, None, 1, 1)


@pytest.mark.parametrize("way", WAYS)
def test_the_failure_of_a_child_stays_if_the_program_fails_too(way, tmp_path):
    job = run_job(tmp_path, TRAINING, FAILING_CHILD, "raise SystemExit(3)", way=way)
    assert (job.status, job.blamed) == (3, "blame")


def test_a_data_set_with_the_name_of_the_log_stays_as_it_is(tmp_path, capsys):
    (tmp_path / "train.jsonl").write_text('{"text": "a sample"}\n')
    RunLog(str(tmp_path / "train.json")).append("alarm", STORED)
    assert (tmp_path / "train.jsonl").read_text() == '{"text": "a sample"}\n'
    assert json.loads((tmp_path / "train.torchblame.jsonl").read_text())["event"] == "alarm"
    assert "train.torchblame.jsonl" in capsys.readouterr().err


def test_another_programs_lock_on_the_folder_costs_no_report(tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    job = run_job(tmp_path, TRAINING, "train()")
    os.close(folder)
    assert job.blamed == "blame"


def test_the_path_counts_from_the_folder_in_which_the_job_began(tmp_path):
    job = run_job(tmp_path, "import os; os.chdir('/')", TRAINING, "train()", way="environment")
    assert job.blamed == "blame"
