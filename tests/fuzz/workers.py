"""Forks a fresh worker for each batch of programs and each mode.

This process imports torch once for all of them. It never imports torchblame, as a process that is
forked after that behaves differently.
"""

import collections
import faulthandler
import gc
import importlib
import itertools
import os
import pickle
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

from fuzz import records, stories
from fuzz.programs import LARGE, Program
from fuzz.results import MODES, UNWATCHED, Result

SECONDS_UNTIL_HANG = 120
LINES_OF_STDERR = 60


def load_torch(may_use_gpu=False):
    for name in ("TORCHBLAME", "TORCHBLAME_OPTIONS", "TORCHBLAME_RUN"):
        os.environ.pop(name, None)
    # A pool of threads would not survive a fork.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    if not may_use_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    for name in ("fuzz.running", "torch._dynamo", "numpy.random", "concurrent.futures.thread"):
        importlib.import_module(name)
    exec(stories.IMPORTS, {})
    if "torchblame._extension" in sys.modules:
        raise RuntimeError("torchblame has been loaded already, so no run would be unwatched")
    # Otherwise a warning that torch gives once would depend on the worker's earlier programs.
    sys.modules["torch"].set_warn_always(True)
    # A program's objects then stay young, and are collected without a walk over all of torch's.
    # Freezing would do that too, but makes each of torchblame's searches of the heap much slower.
    gc.collect()
    gc.set_threshold(5000, 10**9)


@dataclass
class Task:
    mode: str
    programs: list[Program]


class Worker:
    def __init__(self, task, folder):
        self.task, self.folder = task, folder
        # `outcomes` closes both files.
        self.results = tempfile.TemporaryFile()  # noqa: SIM115
        self.stderr = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.work()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def work(self):
        from fuzz.running import run

        os.dup2(self.stderr.fileno(), 2)
        # AddressSanitizer's own account of a crash says more.
        if "asan" not in os.environ.get("LD_PRELOAD", ""):
            faulthandler.enable(2)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, 2, chain=True)
        signal.alarm(SECONDS_UNTIL_HANG)
        if self.task.mode != UNWATCHED:
            importlib.import_module("torchblame").detect_anomaly()
        # Half of the workers watch as the command line does, and half as a block in code does.
        is_recorded = self.task.mode != UNWATCHED and self.task.programs[0].seed // 20 % 2 == 0
        if is_recorded:
            records.open_record()
        for program in self.task.programs:
            signal.alarm(SECONDS_UNTIL_HANG)
            self.stderr.seek(0)
            self.stderr.truncate()
            result = run(program, path_of(program, self.folder), self.task.mode)
            result.stale_facts = records.stale_facts() if is_recorded else []
            pickle.dump(result, self.results)
            self.results.flush()
            if result.has_lost_context:
                break
        if is_recorded:
            records.remove_records()

    def outcomes(self, status):
        """The results of the programs that have run, with one for the program that has died."""
        results = []
        with self.results, self.stderr:
            self.results.seek(0)
            self.stderr.seek(0)
            while len(results) < len(self.task.programs):
                if results and results[-1].has_lost_context:
                    break
                try:
                    results.append(pickle.load(self.results))
                except (EOFError, pickle.UnpicklingError):
                    stderr = self.stderr.read().decode(errors="replace")
                    results.append(Result(death=death_of(status, stderr)))
                    break
        return results


def death_of(status, stderr):
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGALRM:
        cause = f"the process hung for {SECONDS_UNTIL_HANG} seconds"
    elif code < 0:
        cause = f"the process died of {signal.Signals(-code).name}"
    else:
        cause = f"the process exited with status {code}"
    # These two endings are long enough to push the cause out of the tail.
    stderr = stderr.partition("Shadow bytes around")[0].partition("Extension modules:")[0]
    lines = stderr.strip().splitlines()
    if "AddressSanitizer" not in stderr:
        lines = lines[-LINES_OF_STDERR:]
    return "\n".join([cause, *(f"    {line[:240]}" for line in lines)])


def path_of(program, folder):
    return Path(folder, f"{program.seed}.py").resolve()


def written_ahead(batches, folder, lead):
    """Writes each batch's files `lead` batches early, and the first ones at once.

    A report is slow on a file that is as new as the process, as that may have been edited.
    """

    def write(batch):
        for program in batch:
            path_of(program, folder).write_text(program.source)
        return batch

    def in_turn():
        while ready:
            ready.extend(map(write, itertools.islice(batches, 1)))
            yield ready.popleft()

    ready = collections.deque(map(write, itertools.islice(batches, lead)))
    return in_turn()


def tasks_of(batch):
    """A large program has a process to itself, whose peak of memory is then the program's."""
    groups = [[program for program in batch if program.sort != LARGE]]
    groups += [[program] for program in batch if program.sort == LARGE]
    return [Task(mode, group) for group in groups if group for mode in MODES]


def run_all(batches, folder, jobs):
    """Yields each program with its result in each mode. A batch is taken when a job is free."""
    waiting, running, results = collections.deque(), {}, collections.defaultdict(dict)
    try:
        while True:
            while len(running) < jobs:
                if not waiting:
                    waiting.extend(tasks_of(next(batches, [])))
                if not waiting:
                    break
                worker = Worker(waiting.popleft(), folder)
                running[worker.pid] = worker
            if not running:
                return
            pid, status = os.wait()
            if (worker := running.pop(pid, None)) is None:
                continue
            task, outcomes = worker.task, worker.outcomes(status)
            if left := task.programs[len(outcomes) :]:
                waiting.appendleft(Task(task.mode, left))
            for program, result in zip(task.programs, outcomes, strict=False):
                results[program.seed][task.mode] = result
                if len(results[program.seed]) == len(MODES):
                    yield program, results.pop(program.seed)
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
