"""Runs one program in this process, and writes down what it did."""

import contextlib
import gc
import logging
import os
import re
import warnings
from pathlib import Path

from fuzz.notebook import Notebook
from fuzz.results import UNWATCHED, Blame, Result


def blame_of(report, path):
    data = report.to_dict()
    candidates = (data["evidence"].get("birth") or {}).get("candidates")
    return Blame(
        line=data["blame"]["line"] if data["blame"]["file"] == str(path) else None,
        message=data["message"],
        code=data["code"],
        is_certain=not candidates or (candidates["lines"] == 1 and candidates["is_complete"]),
        related_lines=tuple(each["line"] for each in data["related"]),
    )


@contextlib.contextmanager
def watching(program, path, mode, result):
    import torchblame

    # Alarms go to a handler, so that the program goes on after a recomputation.
    def on_alarm(report):
        if not result.alarms:
            result.alarms.append(blame_of(report, path))

    listener = logging.Handler()
    listener.emit = lambda record: result.logged.append(record.getMessage())
    logger = logging.getLogger("torchblame")
    logger.setLevel(logging.INFO)
    logger.addHandler(listener)
    try:
        with torchblame.detect_anomaly(
            scan=mode,
            max_skips=program.max_skips,
            on_anomaly=on_alarm,
            on_finding=lambda report: result.findings.append(blame_of(report, path)),
        ):
            yield
    finally:
        logger.removeHandler(listener)


def peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024


def run(program, path, mode):
    """Runs the program, whose source is in `path`, and leaves the process ready for the next."""
    result = Result()
    own_errors = path.with_suffix(f".{mode}.errors")
    if mode != UNWATCHED:
        os.environ["TORCHBLAME_OWN_ERRORS"] = str(own_errors)
    names = {"__name__": "program", "__file__": str(path)}
    scope = contextlib.nullcontext() if mode == UNWATCHED else watching(program, path, mode, result)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(compile(program.source, str(path), "exec"), names)
        try:
            with scope:
                names["train"](Notebook(result).note)
        except Exception as error:
            result.error = f"{type(error).__name__}: {error}"
    result.warnings = sorted({str(each.message)[:80] for each in caught})
    result.peak_megabytes = peak_megabytes()
    names.clear()
    gc.collect(1)
    if mode != UNWATCHED:
        from torchblame._extension import C

        C.start_afresh()
    if own_errors.exists():
        result.own_errors = own_errors.read_text(errors="replace").splitlines()
        own_errors.unlink()
    return result
