"""An alarm is printed once, whatever the program does with it. One that is lost fails the run."""

import pytest

from support.runs import TRAINING, WAYS, run_job


@pytest.mark.parametrize("way", WAYS)
def test_an_alarm_that_is_caught_in_each_step_is_printed_once(way, tmp_path):
    job = run_job(
        tmp_path, TRAINING, "train(40, lambda step: 4 < step < 30, RuntimeError)", way=way
    )
    assert (job.status, job.times_shown, job.report) == (0, 1, None)
    assert job.events == [("alarm", "blame")]


HANDLERS = {
    "raises it again": ("raise", 1),
    "lets the next one through": ("train()", 1),
    "prints its traceback": ("import traceback; traceback.print_exc()", 0),
    "prints it": ("print(error, file=sys.stderr)", 0),
    "prints its first line": ("print(str(error).splitlines()[0], file=sys.stderr)", 0),
    "logs it and exits": ("import logging; logging.exception('failed'); sys.exit(3)", 3),
    "prints it as Rich does": (
        "import rich.console as c; c.Console(stderr=1).print_exception()",
        0,
    ),
    "exits in silence": ("sys.exit(3)", 3),
    "leaves at once": ("os._exit(3)", 3),
    "raises another": ("raise ValueError('failed') from error", 1),
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_it_is_never_printed_twice(handler, tmp_path):
    line, status = HANDLERS[handler]
    job = run_job(tmp_path, TRAINING, f"try: train()\nexcept RuntimeError as error: {line}")
    assert (job.status, job.stderr.count("the loss reached backward()")) == (status, 1), job.stderr
    assert job.events == [("alarm", "blame")] and job.blamed == ("blame" if status else None)


def test_one_that_is_kept_is_printed_while_the_program_runs(tmp_path):
    job = run_job(tmp_path, TRAINING, """
        import time
        try: train()
        except RuntimeError as error: kept = error
        while "write" in vars(sys.stderr): time.sleep(0.05)
        time.sleep(0.5), os.kill(os.getpid(), 9)
    """)  # fmt: skip
    assert (job.status, job.times_shown) == (-9, 1)


def test_what_the_program_catches_in_its_own_scope_is_its_own_affair(tmp_path):
    job = run_job(tmp_path, TRAINING, """
        import torchblame
        with torchblame.detect_anomaly():
            train(guard=RuntimeError)
    """)  # fmt: skip
    assert (job.status, job.stderr, job.log) == (0, "", [])


def test_a_replayed_step_is_shown_only_with_its_line(tmp_path):
    job = run_job(tmp_path, """
        import torch, torchblame
        @torchblame.replay
        def step():
            torch.zeros((), requires_grad=True).log().backward()  # <- blame
        try: step()
        except RuntimeError: pass
    """)  # fmt: skip
    assert job.stderr.count("AnomalyError") == 1 and job.events == [("alarm", "blame")]


HEAD = """
import asyncio, multiprocessing, threading, torchblame
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
fork = multiprocessing.get_context("fork")
def wrapping():
    try: train()
    except RuntimeError as error: raise ValueError("training has failed") from error
async def task(): train()
async def start(): return await asyncio.wait([asyncio.create_task(task())])
"""
LOST = {
    "thread": "threading.Thread(target=train).start()",
    "thread under a silent hook": "threading.excepthook = id; threading.Timer(0, train).start()",
    "thread in a scope": "threading.Thread(target=torchblame.detect_anomaly()(train)).start()",
    "dropped future": "with ThreadPoolExecutor() as pool: pool.submit(train)",
    "wrapped, in a thread": "threading.Thread(target=wrapping).start()",
    "wrapped, in a future": "with ThreadPoolExecutor() as pool: pool.submit(wrapping)",
    "kept future": "future = ThreadPoolExecutor().submit(train)",
    "future of a process": "with ProcessPoolExecutor(1, fork) as pool: pool.submit(train)",
    "result of a pool": "with fork.Pool(1) as pool: pool.apply_async(train).wait()",
    "dropped task": "asyncio.run(start())",
    "kept task": "tasks = asyncio.run(start())",
}


@pytest.mark.parametrize(
    ("place", "way"),
    [*((place, "command") for place in LOST), ("thread", WAYS[1]), ("kept future", WAYS[1])],
)
def test_one_that_nobody_sees_fails_the_run(place, way, tmp_path):
    job = run_job(tmp_path, TRAINING, HEAD, LOST[place], way=way)
    assert (job.status, job.blamed, job.events) == (1, "blame", [("alarm", "blame")]), job.stderr
    assert job.times_shown == 1, job.stderr


READ = {
    "exception": "print(type(ThreadPoolExecutor().submit(train).exception()))",
    "result": "try: ThreadPoolExecutor().submit(train).result()\nexcept RuntimeError: pass",
    "wrapped": "try: ThreadPoolExecutor().submit(wrapping).result()\nexcept ValueError: pass",
    "map": "try: fork.Pool(2).map(train, [8, 8])\nexcept RuntimeError: pass",
    "task": "for each in asyncio.run(start())[0]: each.exception()",
}


@pytest.mark.parametrize("way_of_reading", READ)
def test_one_that_is_read_from_its_future_counts_as_caught(way_of_reading, tmp_path):
    job = run_job(tmp_path, TRAINING, HEAD, READ[way_of_reading])
    assert (job.status, job.times_shown, job.report) == (0, 1, None), job.stderr


def test_one_that_a_pool_hands_to_the_parent_is_printed_and_logged_once(tmp_path):
    job = run_job(tmp_path, TRAINING, HEAD, "with fork.Pool(1) as pool: pool.map(train, [8])")
    assert (job.status, job.times_shown, job.events) == (1, 1, [("alarm", "blame")]), job.stderr


def test_an_exception_that_ends_a_thread_gets_its_report_and_keeps_the_status(tmp_path):
    job = run_job(tmp_path, """
        import threading, torch
        threading.Thread(target=lambda: torch.ones(2) + torch.ones(3)).start()  # <- blame
    """)  # fmt: skip
    assert (job.status, job.report, job.events) == (0, None, [("exception", "blame")])
    assert job.stderr.count("torchblame: ") == 1


def test_an_exception_in_a_pool_gets_the_workers_report(tmp_path):
    job = run_job(tmp_path, """
        import multiprocessing, torch
        layer, data = torch.nn.Linear(4, 1), torch.ones(3)
        def work(): layer(data)  # <- blame
        with multiprocessing.get_context("fork").Pool(1) as pool: pool.apply(work)
    """)  # fmt: skip
    assert (job.status, job.times_shown, job.events) == (1, 1, [("exception", "blame")])


def test_a_redirected_stderr_does_not_swallow_it(tmp_path):
    job = run_job(tmp_path, TRAINING, """
        import contextlib, io
        with contextlib.redirect_stderr(io.StringIO()): train(guard=RuntimeError)
    """)  # fmt: skip
    assert (job.status, job.times_shown) == (0, 1)


def test_a_retry_that_empties_its_log_gets_the_report_again(tmp_path):
    job = run_job(tmp_path, TRAINING, """
        import subprocess
        for _ in range(0 if sys.argv[1:] else 2):
            subprocess.run([sys.executable, __file__, "child"], stderr=open("attempt.log", "w"))
        sys.argv[1:] and train()
    """)  # fmt: skip
    assert job.status == 0 and "# <- blame" in (tmp_path / "attempt.log").read_text()


def test_the_failure_of_a_thread_is_not_called_a_childs(tmp_path):
    ending = "thread = threading.Thread(target=train)\nthread.start(), thread.join(), 1 / 0"
    job = run_job(tmp_path, TRAINING, HEAD, ending)
    assert (job.status, job.blamed) == (1, "blame") and "child" not in job.stderr


def test_a_program_that_calls_the_hook_for_exceptions_and_goes_on_keeps_its_status(tmp_path):
    ending = "try: torch.ones(2).view(3)\nexcept RuntimeError: sys.excepthook(*sys.exc_info())"
    job = run_job(tmp_path, TRAINING, ending, way="environment")
    assert (job.status, job.stderr.count("torchblame: ")) == (0, 1)
