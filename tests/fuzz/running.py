"""Runs one program in this process, and writes down what it did."""

import contextlib
import gc
import logging
import os
import re
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from fuzz import oracle
from fuzz.notebook import Notebook
from fuzz.programs import NON_FINITE, STORY
from fuzz.results import UNWATCHED, Blame, Result
from fuzz.truth import Truth


def blame_of(report, path):
    data = report.to_dict()
    birth = data["evidence"].get("birth") or {}
    candidates = birth.get("candidates")
    return Blame(
        line=data["blame"]["line"] if data["blame"]["file"] == str(path) else None,
        message=data["message"],
        code=data["code"],
        is_certain=not candidates or (candidates["lines"] == 1 and candidates["is_complete"]),
        why_not_inside=birth.get("second_run") if birth.get("compiled", "no") != "no" else None,
        related_lines=tuple(each["line"] for each in data["related"]),
    )


@contextlib.contextmanager
def watching(program, path, mode, result, truth):
    import torchblame

    def judge_facts(report):
        # The program shows the values of its first fault, and not of all that follows from that.
        if truth and report and not result.claims:
            try:
                result.claims += oracle.judge(report.to_dict(), truth, program.source)
            except Exception:
                result.claims.append(("the oracle's own error", traceback.format_exc(), False))

    # Alarms go to a handler, so that the program goes on after a recomputation.
    def on_alarm(report):
        if not result.alarms:
            result.alarms.append(blame_of(report, path))
            judge_facts(report)

    listener = logging.Handler()
    listener.emit = lambda record: result.logged.append(record.getMessage())
    logger = logging.getLogger("torchblame")
    logger.setLevel(logging.INFO)
    logger.addHandler(listener)
    hook = register_optimizer_step_post_hook(lambda *_: truth and truth.tell("update"))
    try:
        with torchblame.detect_anomaly(
            scan=mode,
            max_skips=program.max_skips,
            on_anomaly=on_alarm,
            on_finding=lambda report: result.findings.append(blame_of(report, path)),
        ):
            yield
    except Exception as error:
        if program.sort == STORY and not result.alarms:
            judge_facts(torchblame.report_of(error))
        raise
    finally:
        hook.remove()
        logger.removeHandler(listener)


def peak_megabytes():
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def run(program, path, mode):
    """Runs the program, whose source is in `path`, and leaves the process ready for the next."""
    result = Result()
    own_errors = path.with_suffix(f".{mode}.errors")
    if mode != UNWATCHED:
        os.environ["TORCHBLAME_OWN_ERRORS"] = str(own_errors)
    names = {"__name__": "program", "__file__": str(path)}
    has_facts = program.sort in (NON_FINITE, STORY) and not program.is_compiled
    truth = Truth() if mode != UNWATCHED and has_facts else None
    scope = watching(program, path, mode, result, truth)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile(program.source, str(path), "exec"), names)
        try:
            with contextlib.nullcontext() if mode == UNWATCHED else scope:
                names["train"](Notebook(result, truth).note)
        except Exception as error:
            # What a card has free depends on the other workers.
            result.error = f"{type(error).__name__}: {error}".partition("GPU 0 has")[0]
    messages = {re.sub(r"pid=\d+", "", str(each.message))[:80] for each in caught}
    # cuBLAS warns of a thread that is new to it, and a pool picks its threads by chance.
    result.warnings = sorted(each for each in messages if "no current CUDA context" not in each)
    if program.is_compiled:
        result.notes.append(("graphs", str(torch._dynamo.utils.counters.pop("stats", None))))
        torch.compiler.reset()
    result.peak_megabytes = peak_megabytes()
    names.clear()
    del truth, scope
    if is_sharded := dist.is_initialized():
        dist.destroy_process_group()
    gc.collect(2 if is_sharded else 1)  # The next report would count a model that is left over.
    if mode != UNWATCHED:
        from torchblame._extension import C

        C.start_afresh()
    if is_sharded:
        gc.collect()  # On a card it takes two passes.
    if own_errors.exists():
        result.own_errors = own_errors.read_text(errors="replace").splitlines()
        own_errors.unlink()
    return result
