"""Whoever fails because of a death reports the dead one's line."""

import pytest

from support import marks_of, python, write_script
from support.deaths import PRELUDE, death_of
from support.runs import Job, run_job

LOADER = """
class Records(Dataset):
    def __len__(self): return 64
    def __getitem__(self, index):
        if index == 37: {death}
        return torch.ones(2)

if __name__ == "__main__":
    for batch in DataLoader(Records(), 4, num_workers={workers}, multiprocessing_context={start!r}):
        step()
"""


@pytest.mark.parametrize(("workers", "start"), [(0, None), (2, "fork"), (1, "spawn")])
def test_a_crash_in_a_dataset_has_its_index(workers, start, tmp_path, records):
    job = run_job(tmp_path, PRELUDE, LOADER.format(death="crash()", workers=workers, start=start))
    assert (job.status, job.blamed) == (1 if workers else -11, "crash"), job.stderr
    assert job.report["samples"] == ["37"] and death_of(job)["is_worker"] == bool(workers)
    assert job.events == [("death", "crash")] and job.stderr.count("# <- crash") == 1
    assert ("segmentation fault encountered in worker" in job.stderr) == bool(workers)


def test_a_crash_in_a_workers_collator_does_not_blame_the_loop(tmp_path):
    spoilt = "return (row := torch.ones(2), row.untyped_storage().resize_(0))[0]  # <- blame"
    program = LOADER.format(death=spoilt, workers=1, start="fork")
    job = run_job(tmp_path, PRELUDE, program)
    assert (job.blamed, marks_of(job.report, "crash")) == ("blame", []), job.stderr
    assert job.report["samples"] == ["36", "37", "38", "39"]


def test_a_worker_that_is_killed_has_its_batch_and_no_line(tmp_path):
    program = LOADER.format(death="os.kill(os.getpid(), 9)", workers=2, start="fork")
    job = run_job(tmp_path, PRELUDE, program)
    assert death_of(job)["is_worker"] and job.report["blame"]["file"] is None
    assert job.report["samples"] == ["36", "37", "38", "39"] and "out of memory" not in job.stderr


PARENTS = {
    "exit": """
        child = fork.Process(target=crash); child.start(); child.join()
        sys.exit(child.exitcode)
    """,
    "raise": """
        child = fork.Process(target=crash); child.start(); child.join()
        raise RuntimeError(f"the child has exited with {child.exitcode}")
    """,
    "executor": """
        from concurrent.futures import ProcessPoolExecutor
        ProcessPoolExecutor(1, fork).submit(crash).result()
    """,
    "subprocess": """
        crash() if sys.argv[1:] else subprocess.run([sys.executable, __file__, "child"], check=True)
    """,
}


@pytest.mark.parametrize("parent", PARENTS)
def test_a_parent_reports_its_childs_crash(parent, tmp_path, records):
    job = run_job(tmp_path, PRELUDE, PARENTS[parent])
    assert (job.blamed, job.events, records()) == ("crash", [("death", "crash")], []), job.stderr


PROBE = "probe = fork.Process(target=crash); probe.start(); probe.join(); print(probe.exitcode)\n"


def test_a_child_that_is_meant_to_crash_stays_silent(tmp_path, records):
    job = run_job(tmp_path, PRELUDE, PROBE, "step()")
    assert (job.status, job.stdout, job.stderr, job.log, records()) == (0, "-11\n", "", [], [])


@pytest.mark.parametrize(
    "failure",
    [
        "torch.ones(2) @ torch.ones(3)",
        "open('/no/such/file')",
        "raise ValueError('cannot process val.csv: it is missing')",
        "raise subprocess.CalledProcessError(subprocess.run(['false']).returncode, 'false')",
        "time.sleep(0.1), step(); raise RuntimeError('the process has failed')",
    ],
)
def test_a_later_failure_is_not_put_down_to_that_child(failure, tmp_path):
    job = run_job(tmp_path, PRELUDE, PROBE, f"{failure}  # <- blame\n")
    assert (job.report["kind"], job.blamed) == (
        "exception",
        "blame",
    ) and "SIGSEGV" not in job.stderr


def test_a_child_that_has_become_another_program_has_not_died(tmp_path, records):
    job = run_job(tmp_path, PRELUDE, """
        subprocess.run(["true"], preexec_fn=os.setsid)
        subprocess.run(["sh", "-c", "kill -9 $$"], check=True)  # <- blame
    """)  # fmt: skip
    assert (job.report["kind"], job.blamed, records()) == ("exception", "blame", [])


RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
for index in range(6):
    step()
    if index == 3 and dist.get_rank() == 1: crash()
    dist.all_reduce(torch.ones(2))
"""


@pytest.mark.parametrize("is_launcher_watched", [True, False])
def test_a_rank_under_torchrun(is_launcher_watched, tmp_path):
    script = write_script(tmp_path, PRELUDE + RANKS)
    ours = ["-m", "torchblame", "--report", "report.json"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*ours, *torchrun] if is_launcher_watched else [*torchrun, *ours]
    done = python(*command, script, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    job = Job(tmp_path, done.returncode, done.stdout, done.stderr)
    assert (job.status, job.blamed, job.report["blame"]["rank"]) == (1, "crash", 1), job.stderr
    assert job.stderr.count("# <- crash") == 1


@pytest.mark.parametrize("way", ["command", "environment"])
def test_a_handler_that_raises_again_and_again_does_not_cost_the_report(way, tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        def handler(number, frame):
            files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(frame)]
            if any(file.endswith("annotate.py") for file in files):
                raise RuntimeError("a worker has died")

        import traceback
        x, y = torch.ones(2), torch.ones(3)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        sys.excepthook = lambda *error, show=sys.excepthook: (show(*error), signal.alarm(0))
        import atexit; atexit.register(signal.alarm, 0)
        x @ y  # <- blame
    """, way=way)  # fmt: skip
    assert (job.status, job.blamed, job.times_shown) == (1, "blame", 1), job.stderr
    assert job.stderr.count("RuntimeError: a worker has died") == 1


@pytest.mark.parametrize("way", ["command", "environment"])
def test_a_handler_that_raises_while_its_error_is_printed_does_not_cost_that(way, tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        def handler(number, frame):
            raise TimeoutError("out of time")

        class Interrupted:
            flush = sys.stderr.flush
            def write(self, text):
                signal.raise_signal(signal.SIGUSR1)
                return sys.__stderr__.write(text)

        x, y = torch.ones(2), torch.ones(3)
        signal.signal(signal.SIGUSR1, handler)
        sys.stderr = Interrupted()
        x @ y  # <- blame
    """, way=way)  # fmt: skip
    assert (job.status, job.blamed, job.times_shown) == (1, "blame", 1), job.stderr
    assert job.stderr.count("TimeoutError: out of time") == 1, job.stderr
