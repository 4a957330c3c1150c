"""What a process has left in its record when it is killed, and what it says beforehand."""

import json
import os
import stat
import time

import pytest

from support import mark_at, python
from support.deaths import PRELUDE, death_of
from support.runs import Job, run_job

KILL = "os.kill(os.getpid(), 9)\n"
# The pause lets the process look at its size after each step.
HISTORY = """
history = []
for _ in range({steps}):
    {work}
    history.append({entry})  # <- blame
    time.sleep(0.012)
"""
SEARCHES = """
from torchblame._launch import growth
searches, search = [], growth.report_growth
growth.report_growth = lambda *args, **kwargs: searches.append(1) or search(*args, **kwargs)
"""


def history(steps=45, work="step()", entry="torch.ones(1 << 21) + 1"):
    return HISTORY.format(steps=steps, work=work, entry=entry)


GRAPHS = "model = nn.Sequential(nn.Linear(1, 2048), nn.Tanh())\n" + history(
    steps=70, work="pass", entry="model(torch.ones(1024, 1)).mean()"
)


def last(folder):
    done = python("-m", "torchblame", "--last", "--report", "report.json", cwd=folder)
    return Job(folder, done.returncode, done.stdout, done.stderr)


@pytest.mark.parametrize(
    "loop",
    [
        history(),
        history(work="pass"),
        history(entry="np.ones(1 << 20)"),
        history(work="pass", entry="torch.randn(1 << 21)"),
        history(work="pass", entry="torch.from_numpy(np.ones(1 << 20))"),
        GRAPHS,
        "step(), step()\n" + GRAPHS,
    ],
    ids=["training", "inference", "arrays", "factories", "loading", "graphs", "graphs after steps"],
)
def test_last_names_the_line_that_fills_the_holder(loop, tmp_path):
    killed = run_job(tmp_path, PRELUDE, loop, KILL)
    assert (killed.status, killed.stderr, killed.report) == (-9, "", None)
    job = last(tmp_path)
    assert (job.status, job.blamed, job.events) == (0, "blame", [("death", "blame")]), job.stdout
    assert "history holds" in job.stdout and "out of memory" not in job.stdout


def test_a_leak_is_told_from_the_data_that_was_loaded_before_it(tmp_path):
    loading = history(steps=30, work="pass").replace("history", "data").replace("# <- blame", "")
    run_job(tmp_path, PRELUDE, loading, history(steps=70), KILL)
    assert last(tmp_path).blamed == "blame"


def test_a_larger_holder_that_does_not_grow_is_not_blamed(tmp_path):
    run_job(tmp_path, PRELUDE, "data = [np.ones(1 << 23) for _ in range(10)]\n", history(), KILL)
    assert last(tmp_path).blamed == "blame"


def test_a_buffer_that_has_long_been_full_is_not_blamed(tmp_path):
    ending = "for _ in range(40): step(), time.sleep(0.1)\n"
    run_job(tmp_path, PRELUDE, history(), ending, KILL)
    job = last(tmp_path)
    assert job.report["blame"]["file"] is None and death_of(job)["backward_calls"] == 85


def test_a_steady_process_is_never_searched(tmp_path):
    job = run_job(tmp_path, PRELUDE, SEARCHES, """
        layers = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))
        x = torch.ones(1 << 22, requires_grad=True)
        for _ in range(8):
            y = x
            for _ in range(16): y = y.tanh()
            (y.sum() + layers(torch.ones(2048)).sum()).backward()
        print(len(searches))
    """)  # fmt: skip
    assert (job.status, job.stdout) == (0, "0\n"), job.stderr


def test_a_search_keeps_nothing_alive(tmp_path):
    start = "import gc, weakref; gc.disable()\n"
    ending = "first = weakref.ref(history[0]); del history; print(len(searches) > 0, first())"
    job = run_job(tmp_path, PRELUDE, SEARCHES, start, history(), ending)
    assert (job.stdout, job.stderr) == ("True None\n", "")


def test_a_worker_that_fills_a_cache(tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        class Cached(Dataset):
            def __init__(self): self.cache = {}
            def __len__(self): return 100
            def __getitem__(self, index):
                self.cache[index] = np.ones(1 << 20)  # <- blame
                time.sleep(0.012)
                if index == 50: os.kill(os.getpid(), 9)
                return torch.ones(2)

        loader = DataLoader(Cached(), num_workers=1, multiprocessing_context="fork")
        for batch in loader: step()
    """)  # fmt: skip
    assert (job.status, job.blamed, death_of(job)["line"]) == (1, "blame", "holder"), job.stderr
    assert "cache holds" in job.report["message"] and "arrays" in job.report["message"]


WATCHER = """
def kill_beyond(limit):
    while int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE < limit: time.sleep(0.001)
    os.kill(os.getpid(), 9)

now = int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE
threading.Thread(target=kill_beyond, args=(now + ({megabytes} << 20),), daemon=True).start()
"""


@pytest.mark.parametrize(
    ("request_", "megabytes"),
    [("torch.zeros(1 << 27)", 150), ("x = torch.ones(1 << 26)\nx * 2", 290)],
    ids=["factory", "second of two"],
)
def test_a_giant_request_in_flight_is_blamed(request_, megabytes, tmp_path):
    run_job(tmp_path, PRELUDE, WATCHER.format(megabytes=megabytes), f"{request_}  # <- blame\n")
    job = last(tmp_path)
    assert (job.blamed, death_of(job)["line"]) == ("blame", "request"), job.stdout


def test_a_request_that_has_been_met_is_not(tmp_path):
    run_job(tmp_path, PRELUDE, "torch.zeros(1 << 26)\n", KILL)
    assert last(tmp_path).report["blame"]["file"] is None


CGROUP = """
import pathlib
from torchblame._util import headroom

headroom.CGROUPS = pathlib.Path("cgroup").absolute()
group = headroom._own_cgroups()[0]
group.mkdir(parents=True)
(group / "memory.stat").write_text("anon 1\\ninactive_file 0\\n")
(group / "memory.events").write_text("oom 0\\noom_kill 3\\n")
(group / "memory.max").write_text(str(1 << 30))

def use(megabytes):
    (group / "memory.current").write_text(str(megabytes << 20))
"""


def test_nearing_the_limit_is_logged_once(tmp_path):
    job = run_job(tmp_path, CGROUP, PRELUDE, history(work="step(), use(660 + 8 * len(history))"))
    assert (job.status, job.report, job.events) == (0, None, [("warning", "blame")]), job.stderr
    assert job.stderr.count("memory is running out: history holds") == 1
    assert "are left of 1 GiB" in job.stderr


COUNTED_KILL = "(group / 'memory.events').write_text('oom 1\\noom_kill 4\\n')\n"


def test_out_of_memory_is_said_once_the_kernel_has_counted_a_kill(tmp_path):
    growing = history(work="step(), use(660 + 8 * len(history))")
    run_job(tmp_path, CGROUP, PRELUDE, growing, COUNTED_KILL, KILL)
    job = last(tmp_path)
    assert "was killed, out of memory: history holds" in job.stdout and job.blamed == "blame"


def test_a_holder_is_not_blamed_if_far_more_was_free_than_it_holds(tmp_path):
    run_job(tmp_path, CGROUP, "use(1)", PRELUDE, history(), COUNTED_KILL, KILL)
    job = last(tmp_path)
    assert "was killed, out of memory\n" in job.stdout and "was still free" in job.stdout
    assert job.report["blame"]["file"] is None


def test_last_takes_the_latest_run_of_its_own_folder(tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    nothing = last(tmp_path)
    assert (nothing.status, nothing.report) == (1, None) and "no run" in nothing.stderr
    for folder, steps in ((tmp_path, 1), (tmp_path, 2), (elsewhere, 3)):
        run_job(folder, PRELUDE, "step()\n" * steps, KILL)
    assert death_of(last(tmp_path))["backward_calls"] == 2


def test_last_passes_over_a_run_that_lives(tmp_path):
    ask = "print(subprocess.run([sys.executable, '-m', 'torchblame', '--last']).returncode)"
    assert run_job(tmp_path, PRELUDE, ask).stdout == "1\n"


def test_a_line_whose_file_has_been_edited_since_is_not_quoted(tmp_path):
    run_job(tmp_path, PRELUDE, WATCHER.format(megabytes=150), "torch.zeros(1 << 27)  # <- blame\n")
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("zeros", "empty"))
    job = last(tmp_path)
    assert mark_at(job.report["blame"]) == "blame" and "empty" not in json.dumps(
        job.report["blame"]
    )
    assert "has changed since the process began" in job.stdout


def test_records_are_private_and_do_not_pile_up(tmp_path, records):
    run_job(tmp_path, PRELUDE, KILL)
    (record,) = records()
    assert stat.S_IMODE(record.stat().st_mode) == 0o600 and record.stat().st_size < 512 << 10
    for number in range(40):
        record.with_name(f"torchblame-{number}.record").write_bytes(record.read_bytes())
    torn = record.with_name("torchblame-torn.record")
    torn.write_bytes(record.read_bytes()[:999])
    assert last(tmp_path).status == 0
    os.utime(torn, (0, time.time() - 15 * 24 * 3600))
    run_job(tmp_path, PRELUDE)
    assert len(records()) <= 32 and not torn.exists()


@pytest.mark.parametrize("end", ["pass", "os._exit(3)", "os.execv('/bin/true', ['true'])", "1 / 0"])
def test_an_end_with_a_word_leaves_no_record(end, tmp_path, records):
    job = run_job(tmp_path, PRELUDE, "print(os.listdir(os.environ['TMPDIR']), flush=True)\n", end)
    assert ".record" in job.stdout and records() == []
