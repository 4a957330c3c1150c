"""A program under the command line, or under TORCHBLAME=1, ends as it would unwatched."""

import json
import os
import resource
import subprocess
import sys

import pytest

from support import mark_at, python, run_watched, write_script

WAYS = {"command": (["-m", "torchblame"], {}), "environment": ([], {"TORCHBLAME": "1"})}
THREADED = """
import concurrent.futures, multiprocessing, sys, threading
import torch

is_under_way = threading.Event()

def train():
    weight = torch.ones(4, requires_grad=True)
    loss = (weight.sum() - 99).sqrt()  # <- blame
    loss.backward()
    is_under_way.set()
    threading.main_thread().join()
    {then}

def start():
    threading.Thread(target=train).start()
    is_under_way.wait()

def in_child():
    child = multiprocessing.get_context("fork").Process(target=start)
    child.start(), child.join()
    sys.exit(child.exitcode)

{ending}
"""


@pytest.mark.parametrize("way", WAYS)
def test_the_programs_tmpdir_holds(way, tmp_path):
    script = write_script(tmp_path, """
        import os, tempfile, torch
        os.environ["TMPDIR"] = os.getcwd()
        print(os.path.samefile(tempfile.gettempdir(), "."))
    """)  # fmt: skip
    launcher, variables = WAYS[way]
    assert python(*launcher, script, cwd=tmp_path, env=variables).stdout == "True\n"


@pytest.mark.parametrize("way", WAYS)
def test_it_is_watched_where_nothing_can_be_written(way, tmp_path):
    source = "import torch\ntorch.zeros((), requires_grad=True).log().backward()\n"
    launcher, variables = WAYS[way]
    done = subprocess.run(
        [sys.executable, *launcher, write_script(tmp_path, source)],
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert done.returncode == 1 and done.stderr.startswith("torchblame.AnomalyError: the loss")


@pytest.mark.parametrize(
    ("ending", "status"),
    [("start()", 0), ("start(), sys.exit(0)", 0), ("start(), 1 / 0", 1), ("in_child()", 0)],
)
def test_a_thread_may_test_its_loss_after_the_last_line(ending, status, tmp_path):
    script = write_script(tmp_path, THREADED.format(then="print(loss.isnan())", ending=ending))
    done, report = run_watched(script)
    assert (done.returncode, done.stdout) == (status, "tensor(True)\n"), done.stderr
    assert "AnomalyError" not in done.stderr and (report or {}).get("kind") != "non_finite"


@pytest.mark.parametrize("ending", ["start()", "in_child()"])
def test_a_thread_that_never_tests_it_fails_the_run(ending, tmp_path):
    script = write_script(tmp_path, THREADED.format(then="print('over')", ending=ending))
    done, report = run_watched(script)
    assert (done.returncode, done.stdout, mark_at(report["blame"])) == (1, "over\n", "blame")


def test_a_pool_that_is_never_shut_down_does_not_hang_the_end(tmp_path):
    ending = "pool = concurrent.futures.ThreadPoolExecutor()\npool.submit(print, 'ran')"
    done, report = run_watched(write_script(tmp_path, THREADED.format(then="", ending=ending)))
    assert (done.returncode, done.stdout, report) == (0, "ran\n", None)


@pytest.mark.parametrize(
    "related",
    [
        [{"file": "a" * 100_000, "line": 1, "label": "x"}, *[{"label": "y"}] * 250],
        [{"file": f"/{number}" + "/a" * 1000, "line": 1, "label": "x"} for number in range(1000)],
    ],
    ids=["one long path", "many alike"],
)
def test_what_show_prints_is_in_proportion_to_the_file(related, tmp_path):
    report = {"version": 1, "kind": "check", "message": "m", "blame": {}, "related": related}
    path = write_script(tmp_path, json.dumps(report), "report.json")
    done = python("-m", "torchblame", "--show", path)
    assert done.returncode == 0 and len(done.stdout) < 2 * path.stat().st_size
    assert all(place.get("file", "")[-200:] in done.stdout for place in related[:3])
