"""Jobs that hang."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time

from support import mark_at, write_script
from support.runs import Job, launch

PRELUDE = """
import contextlib, ctypes, datetime, os, signal, sys, threading, time
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.utils.data import DataLoader, Dataset

TIMEOUT = datetime.timedelta(seconds=float(os.environ.get("TIMEOUT", 60)))
weight = torch.ones(4, requires_grad=True)

def step(group=None):
    (weight * torch.randn(4)).sum().backward()
    dist.all_reduce(weight.grad, group=group)  # <- step

def note_stall():
    open("stalled", "a").close()

def hold_gil():
    ctypes.PyDLL(None).sleep(600)  # <- gil

def join_and_train(rank, ranks):
    store = dist.FileStore("store", ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
    train(rank)
    dist.destroy_process_group()

def fork_ranks(ranks=2):
    mp.start_processes(join_and_train, (ranks,), ranks, start_method="fork")

def join_from_environment():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    train(dist.get_rank())
    dist.destroy_process_group()
"""
TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2")


class Running:
    """A job in a session of its own, which ends with the test."""

    def __init__(self, folder, arguments, env, prefix=()):
        self.folder = folder
        env = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **env}
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                cwd=folder,
                env=env,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def job(self):
        texts = ((self.folder / name).read_text() for name in ("out", "err"))
        return Job(self.folder, self.process.poll(), *texts)

    def until(self, holds, seconds=150):
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and not holds(self.job):
            assert time.monotonic() < deadline, self.job.stderr
            time.sleep(0.1)
        return self.job

    def until_report(self):
        return self.until(lambda job: job.report)

    def until_end(self):
        return self.until(lambda job: False)

    def stall_for(self, seconds):
        self.until(lambda job: (job.folder / "stalled").exists())
        time.sleep(seconds)

    def send(self, number):
        os.killpg(self.process.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # torchrun gives each rank a session of its own.
        for process in _descendants(self.process.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            self.send(signal.SIGKILL)
        self.process.wait()


def _descendants(process):
    found = []
    with contextlib.suppress(OSError):
        for task in os.listdir(f"/proc/{process}/task"):
            with open(f"/proc/{process}/task/{task}/children") as children:
                found += map(int, children.read().split())
    return found + [each for child in found for each in _descendants(child)]


def start(folder, *parts, launcher=(), way="command", flags=(), timeout=60, env=None, prefix=()):
    script = write_script(folder, "".join(map(textwrap.dedent, (PRELUDE, *parts))))
    arguments, variables = launch(way, ["--report", "report.json", *flags], script)
    variables |= {"TIMEOUT": str(timeout), **(env or {})}
    return Running(folder, [*launcher, *arguments], variables, prefix)


def hang_of(job):
    assert job.report and job.report["kind"] == "hang", job.stderr
    return job.report["evidence"]["hang"]


def labels_of(job):
    """The labels of the related places, by their marks."""
    found = {}
    for place in job.report["related"]:
        found[mark_at(place)] = f"{found.get(mark_at(place), '')} {place['label']}".strip()
    return found


def is_undisturbed(job):
    assert (job.status, job.report, job.stderr) == (0, None, "")
    return True
