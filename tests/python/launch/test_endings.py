"""What is known as a process ends is said, however it ends."""

import signal
import subprocess
import sys
import time

import pytest

from support import write_script
from support.runs import WAYS, run_job

FIT = """
import multiprocessing, os, signal, sys, time
from concurrent.futures import ProcessPoolExecutor
from os import _exit
import torch

fork, pid = multiprocessing.get_context("fork"), os.getpid()

def fit(_=None):
    weight = torch.ones(2, requires_grad=True)
    for step in range(6):
        weight.grad = None
        (weight + (2 if step < 5 else -9)).sqrt().sum().backward()  # <- blame
        {update}
    global kept
    kept = weight
"""
UPDATES = {
    "in place": "with torch.no_grad(): weight -= 0.1 * weight.grad",
    "rebound": "weight = (weight - 0.1 * weight.grad).detach().requires_grad_()",
}
ENDS = {
    "pool": ("with fork.Pool(1) as pool: pool.map(fit, [0])", 1),
    "executor": ("with ProcessPoolExecutor(1, fork) as pool: pool.submit(fit).result()", 1),
    "child": (
        "child = fork.Process(target=lambda: sys.exit(fit()))\n"
        "child.start(), child.join(), sys.exit(child.exitcode)",
        1,
    ),
    "fork": ("sys.exit(os.wait()[1] >> 8 if os.fork() else fit())", 1),
    "os._exit": ("fit(), _exit(0)", 1),
    "os._exit with a status": ("fit(), os._exit(status=7)", 7),
    "exec": ("fit(), os.execv('/bin/true', ['true'])", 0),
    "a handler that kills": (
        "signal.signal(15, lambda *_: (signal.signal(15, signal.SIG_DFL), os.kill(pid, 15)))\n"
        "fit(), signal.raise_signal(15), time.sleep(60)",
        -15,
    ),
    "sigterm": ("fit(), signal.raise_signal(15), print('survived', flush=True)", -15),
}


@pytest.mark.parametrize(
    ("end", "update", "way"),
    [
        *((end, "rebound", "command") for end in ENDS),
        *((end, "in place", "environment") for end in ENDS),
    ],
)
def test_harm_from_the_last_step_is_reported(end, update, way, tmp_path):
    ending, status = ENDS[end]
    job = run_job(tmp_path, FIT.format(update=UPDATES[update]), ending, way=way)
    assert (job.status, job.stdout, job.times_shown) == (status, "", 1), job.stderr
    assert job.blamed == "blame" and job.events == [("alarm", "blame")]


@pytest.mark.parametrize("flags", [[], ["--on-anomaly", "warn"]], ids=["raise", "warn"])
@pytest.mark.parametrize("target", ["weight", "weight.data"])
def test_a_write_to_a_weight_is_reported_at_once(target, flags, tmp_path):
    update = f"with torch.no_grad(): {target}.sub_(weight.grad)"
    job = run_job(
        tmp_path, FIT.format(update=update), "fit(), os.kill(os.getpid(), 9)", flags=flags
    )
    assert (job.status, job.times_shown, len(job.log)) == (-9, 1, 1)
    assert "This weight is damaged, and others may follow" in job.stderr


def test_a_write_that_the_loop_mends_is_not_announced(tmp_path):
    job = run_job(tmp_path, """
        import torch
        weight = torch.zeros(2, requires_grad=True)
        for _ in range(3):
            weight.sum().backward()
            with torch.no_grad():
                weight /= weight.norm()
                weight[weight.isnan()] = 0
            weight.grad = None
    """)  # fmt: skip
    assert (job.status, job.stderr, job.log) == (0, "", [])


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_process_ends_as_it_would_unwatched(way, tmp_path):
    job = run_job(tmp_path, """
        import os, signal, torch
        torch.ones(2, requires_grad=True).sum().backward()
        handlers = {signal.getsignal(each) for each in (4, 6, 7, 8, 11, 15)}
        print(handlers == {signal.SIG_DFL}, flush=True)
        os._exit(0)
    """, way=way)  # fmt: skip
    assert (job.status, job.stdout, job.stderr, job.log) == (0, "True\n", "", [])


def test_the_programs_own_handler_of_sigterm_decides(tmp_path):
    ending = "fit()\nprint(signal.signal(15, lambda *_: print('handled')) == signal.SIG_DFL)\n"
    job = run_job(tmp_path, FIT.format(update="pass"), ending, "signal.raise_signal(15)")
    assert (job.status, job.stdout, job.blamed) == (1, "True\nhandled\n", "blame")


@pytest.mark.parametrize(
    ("wait", "is_reported"),
    [("time.sleep(600)", True), ("sum(iter(int, 1))", False)],
    ids=["asleep", "stuck in C"],
)
def test_sigterm_from_outside_always_ends_the_process(wait, is_reported, tmp_path):
    script = write_script(tmp_path, FIT.format(update="pass") + f"fit(), os.write(1, b'.'), {wait}")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "torchblame", script], **pipes) as process:
        process.stdout.read(1)
        time.sleep(0.3)
        process.terminate()
        try:
            stderr = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == -signal.SIGTERM and ("# <- blame" in stderr or not is_reported)


FAILING = """
import logging, os, sys, traceback
import torch

def train():
    torch.nn.Linear(4, 1)(torch.ones(8, 4, dtype=torch.float64))  # <- blame
"""
LAUNCHERS = {
    "print and exit": "try: train()\nexcept Exception: traceback.print_exc(); sys.exit(4)",
    "raise SystemExit": "try: train()\nexcept Exception as error: raise SystemExit(4) from error",
    "os._exit": "try: train()\nexcept Exception: logging.exception('failed'); os._exit(4)",
    "return a status": """
        def main():
            try: train()
            except Exception: logging.exception("failed"); return 4
        sys.exit(main())
    """,
    "inside a step": """
        import torchblame
        try:
            with torchblame.step(index=3): train()
        except Exception: traceback.print_exc(); sys.exit(4)
    """,
    "click": """
        import click
        class Failed(click.ClickException): exit_code = 4
        @click.command()
        def main():
            try: train()
            except RuntimeError as error: raise Failed(str(error)) from error
        main()
    """,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_that_exits_on_an_exception_gets_its_report(launcher, way, tmp_path):
    job = run_job(tmp_path, FAILING, LAUNCHERS[launcher], way=way)
    assert (job.status, job.blamed, job.events) == (4, "blame", [("exception", "blame")])
    assert job.stderr.count("torchblame: ") == 1 and "float64" in job.stderr


NO_FAILURES = {
    "wrong arguments": "import argparse; argparse.ArgumentParser().parse_args(['--wrong'])",
    "a status of 0": "try: train()\nexcept Exception: traceback.print_exc(); sys.exit(0)",
    "evaluation went on": """
        try: train()
        except Exception: traceback.print_exc()
        sys.exit(2 if torch.ones(2).mean() < 2 else 0)
    """,
}


@pytest.mark.parametrize("ending", NO_FAILURES)
def test_an_exit_that_no_exception_of_the_programs_has_caused_gets_none(ending, tmp_path):
    job = run_job(tmp_path, FAILING, NO_FAILURES[ending], way="environment")
    assert (job.report, job.log) == (None, []) and "torchblame" not in job.stderr
