"""SIGTERM says where the job stood, and blames that only after a stall."""

import pytest

from support.deaths import PRELUDE, death_of
from support.runs import WAYS, run_job

LATER = "subprocess.Popen(['sh', '-c', f'sleep {}; kill {{os.getpid()}}'])\n"


@pytest.mark.parametrize("way", WAYS)
def test_a_healthy_job_gets_one_line_and_no_report(way, tmp_path, records):
    job = run_job(tmp_path, PRELUDE, LATER.format(0.5), "while True: step()\n", way=way)
    (line,) = job.stderr.splitlines()
    assert (job.status, job.report, job.log, records()) == (-15, None, [], [])
    assert "ended by SIGTERM from process" in line and " at train.py:" in line
    assert "backward call" in line


def test_a_long_validation_is_no_stall(tmp_path):
    ending = "step()\nwhile True: torch.ones(2).sum(), time.sleep(0.01)\n"
    job = run_job(tmp_path, PRELUDE, LATER.format(6), ending)
    assert (job.status, job.report, len(job.stderr.splitlines())) == (-15, None, 1)


def test_a_stall_is_blamed_on_the_thread_that_trains(tmp_path):
    job = run_job(tmp_path, PRELUDE, f"""
        def train():
            step(), step()
            {LATER.format(6).strip()}
            threading.Event().wait()  # <- blame
        threading.Thread(target=train).start()
    """)  # fmt: skip
    assert (job.status, job.blamed, job.times_shown) == (-15, "blame", 1), job.stderr
    assert 5 <= death_of(job)["idle_seconds"] < 60


def test_a_pool_that_ends_its_workers_is_silent(tmp_path, records):
    job = run_job(tmp_path, PRELUDE, """
        def work(_): step()
        for _ in range(3):
            with fork.Pool(2) as pool: pool.map(work, range(4))
    """)  # fmt: skip
    assert (job.status, job.stderr, job.log, records()) == (0, "", [], [])


def test_a_job_that_waits_for_a_dead_child_gets_that_childs_report(tmp_path):
    job = run_job(tmp_path, PRELUDE, LATER.format(1.5), "fork.Pool(1).apply(crash)\n")
    assert (job.status, job.blamed, death_of(job)["signal"]) == (-15, "crash", "SIGSEGV")


# NVRTC does this to SIGTERM when a program first compiles a kernel.
BORROWING = """
import ctypes
borrow = ctypes.CDLL(None).signal
borrow.restype, borrow.argtypes = ctypes.c_void_p, (ctypes.c_int, ctypes.c_void_p)
for number in (15, 11):
    borrow(number, borrow(number, 1))
step()
"""
JOINING = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""


@pytest.mark.parametrize("then", ["", JOINING], ids=["alone", "in a group"])
def test_a_library_has_given_the_signal_back_without_its_flags(then, tmp_path):
    ending = LATER.format(0.5) + "for _ in range(2000): step(), time.sleep(0.01)\n"
    job = run_job(tmp_path, PRELUDE, BORROWING, then, ending)
    (line,) = job.stderr.splitlines()
    assert (job.status, job.report) == (-15, None) and "ended by SIGTERM" in line


def test_so_has_that_of_a_crash(tmp_path):
    job = run_job(tmp_path, PRELUDE, BORROWING, "crash()\n")
    assert (job.status, job.blamed, death_of(job)["signal"]) == (-11, "crash", "SIGSEGV")
