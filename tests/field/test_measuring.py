"""Shows that the field runner sees what a real process does."""

import resource
import signal

from field.measuring import measure


def test_everything_that_a_program_leaves_is_collected(tmp_path):
    program = """
import os, sys
print("out")
print("err", file=sys.stderr)
open("report.rank1.json", "w").close()
print("bad cast", file=open(os.environ["TORCHBLAME_OWN_ERRORS"], "a"), flush=True)
print("1.5\\n2.0", file=open(os.environ["FIELD_WORK_SECONDS"], "a"), flush=True)
sys.exit(3)
"""
    outcome = measure(["-c", program], tmp_path, timeout=60)
    assert (outcome.status, outcome.stdout, outcome.stderr) == (3, "out\n", "err\n")
    assert outcome.reports == ("report.rank1.json",)
    assert outcome.own_errors == ("bad cast",)
    assert outcome.work_seconds == 3.5


def test_the_peak_memory_of_a_child_counts(tmp_path):
    # A new process starts from pytest's own peak, so the child has to go beyond that.
    size_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024 + 50
    program = f"import os\nos.wait() if os.fork() else b'x' * ({size_mb} << 20)"
    assert measure(["-c", program], tmp_path, timeout=60).peak_mb >= size_mb


def test_our_variables_are_not_inherited(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHBLAME_OPTIONS", "--on-finding off")
    program = "import os; print(*[name for name in os.environ if 'TORCHBLAME' in name])"
    assert measure(["-c", program], tmp_path, timeout=60).stdout == "TORCHBLAME_OWN_ERRORS\n"


def test_a_program_that_hangs_is_ended(tmp_path):
    outcome = measure(["-c", "import signal; signal.pause()"], tmp_path, timeout=0.1)
    assert outcome.timed_out
    assert outcome.status == -signal.SIGKILL
