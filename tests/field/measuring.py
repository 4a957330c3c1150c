"""Runs one program in a fresh folder, and records what it did and what it used."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from field.judging import Outcome

FIXED_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
}
running_groups = set()


def environment(inherited, folder, inductor_cache):
    return {
        **{name: value for name, value in inherited.items() if not name.startswith("TORCHBLAME")},
        **FIXED_VARIABLES,
        "HF_HOME": str(folder / "huggingface"),
        "TORCHINDUCTOR_CACHE_DIR": str(inductor_cache),
        "TORCHBLAME_OWN_ERRORS": str(folder / "own_errors"),
        "FIELD_WORK_SECONDS": str(folder / "work_seconds"),
    }


def text_of(path):
    return path.read_text(errors="backslashreplace") if path.exists() else ""


def kill_group(leader):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def kill_running():
    for leader in list(running_groups):
        kill_group(leader)


def wait_for(process, timeout):
    """Returns the usage of the process and the descendants it waited for, and if time ran out."""
    timed_out = threading.Event()

    def give_up():
        timed_out.set()
        kill_group(process.pid)

    timer = threading.Timer(timeout, give_up)
    timer.start()
    running_groups.add(process.pid)
    try:
        _, status, usage = os.wait4(process.pid, 0)
    finally:
        timer.cancel()
        running_groups.discard(process.pid)
        # The ranks and workers of a crashed program would otherwise live on.
        kill_group(process.pid)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage, timed_out.is_set()


def measure(python_arguments, inductor_cache, timeout):
    """Runs Python with these arguments.

    A child's peak memory starts from that of its parent, so the caller must stay small.
    """
    with tempfile.TemporaryDirectory(prefix="field-") as name:
        folder = Path(name)
        current = folder / "current"
        current.mkdir()
        with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
            process = subprocess.Popen(
                [sys.executable, *python_arguments],
                cwd=current,
                env=environment(os.environ, folder, inductor_cache),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        usage, timed_out = wait_for(process, timeout)
        work_of_each_rank = [float(line) for line in text_of(folder / "work_seconds").split()]
        return Outcome(
            status=process.returncode,
            timed_out=timed_out,
            stdout=text_of(folder / "stdout"),
            stderr=text_of(folder / "stderr"),
            reports=tuple(sorted(path.name for path in current.rglob("report*.json*"))),
            own_errors=tuple(text_of(folder / "own_errors").splitlines()),
            peak_mb=usage.ru_maxrss / 1024,
            cpu_seconds=usage.ru_utime + usage.ru_stime,
            work_seconds=sum(work_of_each_rank) or None,
        )
