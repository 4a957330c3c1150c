"""Runs one program in this process, and writes down what it did."""

import contextlib
import ctypes
import gc
import hashlib
import logging
import os
import re
import warnings
from pathlib import Path

import numpy
import torch

from fuzz.results import UNWATCHED, Blame, Result

CAN_BE_HARMED = ("loss", "gradient", "weight", "state")


class Notebook:
    """A program calls `note`, which reads memory directly, so that no op looks like a test."""

    def __init__(self, result):
        self.result = result

    def note(self, name, *values):
        digest = hashlib.sha256()
        for value in values:
            if not isinstance(value, torch.Tensor):
                digest.update(repr(value).encode())
            elif value.is_sparse:
                digest.update(repr((value.shape, value._version, value.is_coalesced())).encode())
                # These two may lie in larger storages, whose other bytes nothing has written.
                self.read(name, value._indices().clone(), digest)
                self.read(name, value._values().clone(), digest)
            else:
                self.read(name, value, digest)
        self.result.notes.append((name, digest.hexdigest()[:16]))

    def read(self, name, tensor, digest):
        storage = tensor.untyped_storage()
        raw = ctypes.string_at(storage.data_ptr(), storage.nbytes())
        version = None if tensor.is_inference() else tensor._version
        form = (tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, version)
        digest.update(raw)
        digest.update(repr(form).encode())
        is_judged = name in CAN_BE_HARMED and tensor.dtype == torch.float32
        if is_judged and not numpy.isfinite(numpy.frombuffer(raw, numpy.float32)).all():
            self.result.harmed.add(name)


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
