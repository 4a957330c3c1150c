"""When a report comes, and that it comes once."""

import signal
import subprocess
import textwrap
import time

import pytest

from support import python, write_script
from support.hangs import PRELUDE, TORCHRUN, hang_of, labels_of, start

MISMATCH = """
def train(rank):
    step()
    note_stall()
    if rank == 0:  # <- blame
        dist.barrier()
    step()
"""
ABSENCE = """
def download():
    note_stall()
    time.sleep(600)  # <- blame

def train(rank):
    for number in range(8):
        step()
        if (rank, number) == (1, 4):
            download()
"""


def test_a_mismatch_is_reported_once_and_before_the_timeout(tmp_path, leftovers):
    with start(tmp_path, MISMATCH, "fork_ranks()", timeout=10) as running:
        job = running.until_end()
    assert hang_of(job)["end"] == "not_yet"
    assert (job.status, job.times_shown, job.events) == (1, 1, [("hang", "blame")])
    assert leftovers() == []


@pytest.mark.parametrize("work", ["pass", "torch.ones(3).sum()"])
def test_ranks_that_tidy_up_after_the_timeout_of_a_mismatch_have_not_agreed(tmp_path, work):
    tidying = textwrap.dedent(f"""
        def train(rank, inner=train):
            try:
                inner(rank)
            finally:
                {work}
                time.sleep(1.5)
    """)
    with start(tmp_path, MISMATCH + tidying, "fork_ranks()", timeout=10) as running:
        job = running.until_end()
    assert (job.status, job.times_shown, job.events) == (1, 1, [("hang", "blame")])


def test_an_absence_gets_one_line_and_then_a_report(tmp_path, leftovers):
    with start(tmp_path, ABSENCE, "fork_ranks()", timeout=10) as running:
        noticed = running.until(lambda job: job.log)
        assert noticed.report is None
        job = running.until_end()
    (line,) = noticed.stderr.splitlines()
    assert line.startswith("torchblame: rank 0 has waited")
    assert line.endswith("; it may only be slow")
    assert (hang_of(job)["end"], job.report["blame"]["rank"], job.times_shown) == ("timeout", 1, 1)
    assert job.events == [("warning", ""), ("hang", "blame")]
    assert labels_of(job)["step"].startswith("rank 0 waits here, in all_reduce")
    assert leftovers() == []


@pytest.mark.parametrize(
    ("number", "end"), [(signal.SIGINT, "interrupt"), (signal.SIGTERM, "sigterm")]
)
def test_a_signal_to_a_stalled_job(tmp_path, number, end):
    with start(tmp_path, ABSENCE, "fork_ranks()") as running:
        running.stall_for(7)
        running.send(number)
        running.until_end()
        time.sleep(1)
        job = running.job
    assert (hang_of(job)["end"], job.blamed, job.times_shown) == (end, "blame", 1)


def test_a_rank_that_holds_the_gil_and_never_runs_its_handler(tmp_path):
    program = """
        def train(rank):
            signal.signal(signal.SIGTERM, lambda *_: None)
            step()
            if rank == 1:
                note_stall()
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
                hold_gil()
            step()

        join_from_environment()
    """
    with start(tmp_path, program, launcher=TORCHRUN) as running:
        running.stall_for(7)
        running.send(signal.SIGTERM)
        job = running.until_report()
    assert (hang_of(job)["end"], job.blamed) == ("sigterm", "gil")


def test_a_stalled_job_that_was_killed(tmp_path):
    with start(tmp_path, ABSENCE, "fork_ranks()") as running:
        running.stall_for(7)
    time.sleep(0.5)
    python("-m", "torchblame", "--last", "--report", "report.json", cwd=tmp_path)
    assert (hang_of(running.job)["end"], running.job.blamed) == ("kill", "blame")


def test_under_torchrun(tmp_path, leftovers):
    with start(
        tmp_path, MISMATCH, "join_from_environment()", launcher=TORCHRUN, timeout=8
    ) as running:
        job = running.until_end()
    assert (job.blamed, job.times_shown, job.events) == ("blame", 1, [("hang", "blame")])
    assert sorted(each.name for each in tmp_path.glob("report*")) == ["report.json", "report.jsonl"]
    assert [each for each in leftovers() if "." in each] == []


def test_a_rank_that_comes_too_late_leaves_the_report_in_place(tmp_path):
    program = """
        def train(rank):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            step()
            time.sleep(9 * rank)  # <- blame
            step()

        join_from_environment()
    """
    with start(tmp_path, program, launcher=TORCHRUN, timeout=6) as running:
        job = running.until_end()
    assert (hang_of(job)["end"], job.blamed) == ("timeout", "blame")


def test_the_abort_of_a_watchdog(tmp_path):
    program = """
        def abort_as_nccl_does():
            time.sleep(5)
            library = ctypes.CDLL(os.environ["THROWER"])
            library.throw_on_own_thread(b"[Rank 0] Watchdog caught collective operation timeout")

        if os.environ["RANK"] == "0":
            threading.Thread(target=lambda: (until_stall(), abort_as_nccl_does())).start()
        join_from_environment()
    """
    source = """
        #include <stdexcept>
        #include <string>
        #include <thread>
        extern "C" void throw_on_own_thread(const char* text) {
          std::thread([=] { throw std::runtime_error(text); }).join();
        }
    """
    waiting = "def until_stall():\n    while not os.path.exists('stalled'): time.sleep(0.1)\n"
    library = tmp_path / "libthrower.so"
    command = ["g++", "-shared", "-fPIC", "-pthread", "-x", "c++", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    with start(
        tmp_path, ABSENCE, waiting, program, launcher=TORCHRUN, env={"THROWER": str(library)}
    ) as running:
        job = running.until_end()
    assert (hang_of(job)["end"], job.blamed, job.times_shown) == ("timeout", "blame", 1)


def test_a_rank_that_is_only_busy_is_not_blamed(tmp_path):
    program = """
        def first():
            torch.ones(2).exp(), time.sleep(0.3)

        def second():
            torch.ones(2).log(), time.sleep(0.3)

        def train(rank):
            step()
            while rank == 1:
                first(), second()
            step()

        fork_ranks()
    """
    with start(tmp_path, program, timeout=6) as running:
        job = running.until_report()
    assert (hang_of(job)["standstill"], job.report["blame"]["line"]) == ("absence", None)
    assert "rank 1 is still at work" in job.stderr


def test_the_failure_of_a_peer_is_no_hang(tmp_path):
    program = """
        def train(rank):
            try:
                step()
                if rank == 1:
                    time.sleep(6)
                    torch.ones(2) @ torch.ones(3)  # <- blame
                step()
            finally:
                dist.destroy_process_group()

        fork_ranks()
    """
    with start(tmp_path, program) as running:
        job = running.until_end()
    assert (job.report["kind"], job.blamed) == ("exception", "blame")
    assert "hang" not in dict(job.events)


def test_a_timeout_outside_a_run_blames_no_line(tmp_path):
    program = """
        import torchblame

        def train(rank):
            with torchblame.detect_anomaly():
                time.sleep(3) if rank == 1 else step()

        def report_and_train(rank, ranks):
            try:
                join_and_train(rank, ranks)
            except RuntimeError as error:
                report = torchblame.report_of(error)
                print(report.blame.line, report.message)

        mp.start_processes(report_and_train, (2,), 2, start_method="fork")
    """
    script = write_script(tmp_path, PRELUDE + textwrap.dedent(program))
    done = python(script, cwd=tmp_path, env={"TIMEOUT": "2", "GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout.startswith("None a wait for other ranks has timed out"), done.stderr
