"""Helpers for all suites. A test marks the lines that it expects with ``# <- name``."""

import importlib.metadata
import json
import linecache
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
IS_TORCH_2_11 = importlib.metadata.version("torch").startswith("2.11.")


def mark_at(place):
    """The mark on the line of a report's place, read from the file itself."""
    linecache.checkcache(place["file"] or "")
    return linecache.getline(place["file"] or "", place["line"] or 0).partition("# <- ")[2].strip()


def related_marks(report):
    return {mark_at(place) for place in report["related"]}


def report_of(error):
    import torchblame

    return torchblame.report_of(error).to_dict()


def text_of(report):
    import torchblame

    return str(torchblame.Report.from_dict(report))


def marks_of(report, relation):
    return [mark_at(place) for place in report["related"] if place["relation"] == relation]


def failure_of(program, *args, raises=Exception, **options):
    """The report of the error that ``program`` ends in under ``detect_anomaly``."""
    import pytest

    import torchblame

    with pytest.raises(raises) as caught, torchblame.detect_anomaly(**options):
        program(*args)
    return report_of(caught.value)


def alarms_of(program, *args, **options):
    import torchblame

    reports = []
    with torchblame.detect_anomaly(on_anomaly=reports.append, **options):
        program(*args)
    return reports


def pass_scanned_steps():
    """Gets past the first steps, and those after a bad one, in which every op is scanned."""
    import torch

    import torchblame

    with torchblame.detect_anomaly():
        for _ in range(2):
            torch.ones((), requires_grad=True).backward()


def python(*arguments, cwd=None, env=None, input=None, timeout=300):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def write_script(folder, source, name="train.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(source).lstrip("\n"))
    return path


def run_watched(script, *arguments, launcher=(), **options):
    """Runs a script under the command line. Returns the process and its report, if any."""
    folder = options.pop("cwd", Path(script).parent)
    report = Path(folder, "report.json")
    command = ["-m", "torchblame", "--report", report, *launcher, script, *arguments]
    done = python(*command, cwd=folder, **options)
    return done, json.loads(report.read_text()) if report.exists() else None
