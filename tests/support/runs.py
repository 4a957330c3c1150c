"""Runs whole programs, under the command line and under ``TORCHBLAME=1``."""

import json
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

from support import mark_at, python, write_script

WAYS = ("command", "environment")

# Its loss is NaN in the steps for which `is_bad` holds. An optimizer would take seconds to import.
TRAINING = """
import os, sys
import torch

def train(steps=8, is_bad=lambda step: step == 5, guard=()):
    model = torch.nn.Linear(4, 1)
    for step in range(steps):
        try:
            shift = -99 if is_bad(step) else 1
            loss = (model(torch.ones(8, 4)).square().mean() + shift).sqrt()  # <- blame
            model.zero_grad()
            loss.backward()
        except guard as error:
            assert "out of memory" not in str(error)
"""


@dataclass
class Job:
    folder: Path
    status: int
    stdout: str
    stderr: str

    @property
    def report(self):
        path = self.folder / "report.json"
        return json.loads(path.read_text()) if path.exists() else None

    @property
    def log(self):
        path = self.folder / "report.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def events(self):
        return [(entry["event"], mark_at(entry["blame"])) for entry in self.log]

    @property
    def times_shown(self):
        """How often a report of ours has quoted the marked line."""
        return len(re.findall(r"^ +\d+ \| .*# <- blame$", self.stderr, re.MULTILINE))

    @property
    def blamed(self):
        return self.report and mark_at(self.report["blame"])


def launch(way, flags, *command):
    """The arguments of Python, and its environment."""
    if way == "command":
        return ["-m", "torchblame", *flags, *command], {}
    return list(command), {"TORCHBLAME": "1", "TORCHBLAME_OPTIONS": shlex.join(flags)}


def run_job(folder, *parts, way="command", flags=(), report=("--report", "report.json"), env=None):
    script = write_script(folder, "".join(map(textwrap.dedent, parts)))
    arguments, variables = launch(way, [*report, *flags], script)
    done = python(*arguments, cwd=folder, env=variables | (env or {}), timeout=120)
    return Job(Path(folder), done.returncode, done.stdout, done.stderr)
