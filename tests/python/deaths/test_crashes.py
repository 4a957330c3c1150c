"""A fatal signal gets its line, and ends the process as it would have."""

import platform
import signal

import pytest

from support import marks_of, python, related_marks, write_script
from support.deaths import PRELUDE, death_of
from support.runs import WAYS, run_job

MODEL = """
class Gate(nn.Module):
    def forward(self, x):
        {call}  # <- blame

model = nn.ModuleDict({{"encoder": nn.Sequential(nn.Linear(2, 2), Gate())}})
for _ in range(2): step()
model["encoder"](torch.ones(2))
"""
TRAP = signal.SIGILL if platform.machine() == "x86_64" else signal.SIGTRAP
CRASHES = {
    "read_at": ("kernels.read_at(16)", signal.SIGSEGV, "0x10, is not mapped"),
    "divide": ("kernels.divide(0)", signal.SIGFPE, "divide of"),
    "trap": ("kernels.trap()", TRAP, "trap of"),
    "recurse": ("kernels.recurse(0)", signal.SIGSEGV, "has overflowed"),
    "free_twice": ("kernels.free_twice()", signal.SIGABRT, "called from free_twice"),
}


@pytest.mark.parametrize("function", CRASHES)
def test_a_crash_names_its_line_module_and_library(function, tmp_path, records):
    call, number, words = CRASHES[function]
    job = run_job(tmp_path, PRELUDE, MODEL.format(call=call), way=WAYS[len(function) % 2])
    death = death_of(job)
    assert (job.status, job.blamed, job.times_shown) == (-number, "blame", 1), job.stderr
    assert job.report["blame"]["module"] == "encoder.1" and job.events == [("death", "blame")]
    assert (death["signal"], death["function"]) == (number.name, function)
    assert "in libkernels.so" in job.report["message"] and words in job.stderr
    assert death["backward_calls"] == 2 and job.report["losses"] == [4, 4] and records() == []


@pytest.mark.parametrize("is_early", [True, False], ids=["before us", "after us"])
def test_faulthandler_speaks_too(is_early, tmp_path):
    start = "import faulthandler; faulthandler.enable()\n"
    parts = (start, PRELUDE) if is_early else (PRELUDE, start)
    job = run_job(tmp_path, *parts, MODEL.format(call="kernels.read_at(16)"))
    assert (job.status, job.blamed, death_of(job)["function"]) == (-11, "blame", "read_at")
    assert job.stderr.count("Fatal Python error: Segmentation fault") == 1
    assert death_of(job)["address"] == 16 or platform.machine() != "x86_64"


@pytest.mark.parametrize("is_early", [True, False], ids=["before us", "after us"])
def test_a_native_handler_of_the_programs_decides(is_early, tmp_path):
    start = "import ctypes, os; ctypes.CDLL(os.environ['KERNELS']).handle_faults()\n"
    job = run_job(tmp_path, *((start, PRELUDE) if is_early else (PRELUDE, start)), "crash()")
    assert (job.status, job.stderr, job.report) == (77, "", None)


def test_other_threads_get_no_further_than_unwatched(tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        from torchblame._launch.records import records_of
        threading.Thread(target=crash).start()
        while not records_of()[0].signal: time.sleep(0.001)
        time.sleep(0.05)
        os.write(1, b"saved"), os._exit(0)
    """)  # fmt: skip
    assert (job.status, job.stdout, job.blamed) == (-11, "", "crash")


def test_a_thread_that_holds_the_gil_does_not_matter(tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        threading.Thread(target=lambda: [os.getpid() for _ in iter(int, 1)], daemon=True).start()
    """, MODEL.format(call="kernels.read_at(16)"))  # fmt: skip
    assert (job.status, job.blamed, job.report["blame"]["module"]) == (-11, "blame", "encoder.1")


def test_a_thread_without_python_blames_no_line(tmp_path):
    job = run_job(tmp_path, PRELUDE, "kernels.crash_on_own_thread()\ntime.sleep(30)  # <- idle\n")
    assert (job.status, job.report["blame"]["file"]) == (-11, None)
    assert marks_of(job.report, "standing") == ["idle"] and death_of(job)["function"] == "read_at"


def test_a_crash_in_backward_has_the_forward_line(tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        weight, factor = torch.ones(64, requires_grad=True), torch.rand(64)
        loss = (weight * factor).sum()  # <- forward
        factor.untyped_storage().resize_(0)  # <- blame
        loss.backward()
    """)  # fmt: skip
    assert (job.status, job.blamed, marks_of(job.report, "crash")) == (-11, "blame", ["forward"])
    assert job.report["blame"]["phase"] == "backward" and death_of(job)["node"] == "MulBackward0"


OPERANDS = {
    "short_storage": "x = torch.ones(1 << 20)\nx.untyped_storage().resize_(0)  # <- blame\n",
    "holds_address": (
        "pages = mmap.mmap(-1, 1 << 22)\n"
        "x = torch.frombuffer(pages, dtype=torch.float32)  # <- blame\npages.close()\n"
    ),
}


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("flaw", OPERANDS)
def test_a_kernel_of_torchs_leads_to_the_operands_flaw(flaw, threads, tmp_path):
    start = f"torch.set_num_threads({threads})\ny = torch.rand(1 << 20) + 1  # <- other\n"
    job = run_job(tmp_path, PRELUDE, start, OPERANDS[flaw], "torch.maximum(y, x)  # <- use\n")
    assert (job.status, job.blamed) == (-11, "blame"), job.stderr
    assert {"use", "other"} <= related_marks(job.report)
    assert death_of(job)["operands"][0]["flaw"] == flaw
    assert job.report["blame"]["op"] == "aten::maximum"


def test_a_sparse_tensor_with_a_bad_index_is_blamed_where_it_was_built(tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        edges = torch.tensor([[0, 1 << 40], [0, 1]])
        graph = torch.sparse_coo_tensor(edges, torch.ones(2), (4, 4))  # <- blame
        graph = graph.coalesce()
        graph.to_dense()  # <- use
    """)  # fmt: skip
    assert (job.blamed, related_marks(job.report)) == ("blame", {"use"}), job.stderr
    assert f"index {1 << 40} where 3 is the highest" in job.stderr


CUT_FILE = """
np.ones(1 << 16, np.float32).tofile("scan é.bin")
scan = np.memmap("scan é.bin", np.float32, "r+")
os.truncate("scan é.bin", 0)
"""


def test_a_bus_error_names_the_mapped_file(tmp_path):
    job = run_job(tmp_path, PRELUDE, CUT_FILE, "np.array(scan)  # <- blame\n")
    assert (job.status, job.blamed) == (-signal.SIGBUS, "blame")
    assert death_of(job)["mapped_file"] == str(tmp_path / "scan é.bin")
    assert not death_of(job)["is_in_torchblame"]


def test_a_crash_in_our_own_code_says_so_first(tmp_path):
    job = run_job(tmp_path, PRELUDE, CUT_FILE, """
        import torchblame
        torchblame.check_finite(torch.frombuffer(scan, dtype=torch.float32))
    """)  # fmt: skip
    assert job.report["message"].startswith("the crash is in torchblame's own code"), job.stderr


def test_a_bad_index_that_aborts_a_parallel_kernel(tmp_path):
    job = run_job(tmp_path, PRELUDE, """
        torch.set_num_threads(2)
        table, rows = torch.ones(10, 512), torch.zeros(4096, dtype=torch.long)

        @torch.compile
        def look_up(rows):
            return table[rows].tanh()

        look_up(rows)
        rows[-1] = 10
        look_up(rows)  # <- blame
    """, env={"TMPDIR": "/tmp"})  # fmt: skip
    assert (job.status, job.blamed, death_of(job)["is_compiled"]) == (-6, "blame", True), job.stderr
    assert "index out of bounds" in death_of(job)["uncaught"] and "OMP_NUM_THREADS=1" in job.stderr


def test_the_signal_keeps_its_cause_for_a_core_file(tmp_path):
    """A tracer sees each signal as the kernel delivers it, and the last is the one that kills."""
    script = write_script(tmp_path, PRELUDE + "kernels.read_at(16)\n")
    tracer = write_script(tmp_path, """
        import ctypes, os, sys
        libc = ctypes.CDLL(None)
        if (child := os.fork()) == 0:
            libc.ptrace(0, 0, 0, 0)
            os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
        info, seen = (ctypes.c_int * 32)(), []
        while os.WIFSTOPPED(status := os.waitpid(child, 0)[1]):
            libc.ptrace(0x4202, child, 0, info)
            seen += [(info[2], info[4])] if info[0] == 11 else []
            libc.ptrace(7, child, 0, 0 if info[0] == 5 else info[0])
        print(seen[-1], os.WTERMSIG(status))
    """, "tracer.py")  # fmt: skip
    unwatched, watched = (python(tracer, *way, script).stdout for way in ((), ("-m", "torchblame")))
    assert watched == unwatched == "(1, 16) 11\n"


def test_a_job_that_can_have_no_record_is_watched_all_the_same(tmp_path):
    start = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))\n"
    job = run_job(tmp_path, start, PRELUDE, """
        print([name for name in os.listdir(os.environ["TMPDIR"]) if "record" in name])
        torch.zeros(1, requires_grad=True).log().sum().backward()  # <- blame
    """, flags=["--max-skips", "0"])  # fmt: skip
    assert (job.status, job.stdout, job.blamed) == (1, "[]\n", "blame")


def test_a_crash_after_an_exec_has_failed(tmp_path):
    program = """
        try:
            os.execvp("there-is-no-such-program", ["it"])
        except OSError:
            crash()
    """
    assert run_job(tmp_path, PRELUDE, program).blamed == "crash"


def test_a_crash_while_the_interpreter_is_torn_down(tmp_path):
    program = """
        class Handle:
            def __del__(self, read_at=kernels.read_at):
                read_at(None)  # <- blame

        sys.handle = Handle()
    """
    assert run_job(tmp_path, PRELUDE, program).blamed == "blame"
