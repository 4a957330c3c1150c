"""A report that a release has stored opens whole, and new ones still have its fields."""

import json
from pathlib import Path

import pytest

from support import ROOT, python, run_watched
from torchblame import Report

FOLDER = Path(__file__).with_name("reports")
EXAMPLES = {
    "non_finite": "overflow.py",
    "finding": "findings/never_cleared.py",
    "out_of_memory": "pile_up.py",
    **{
        kind: f"errors/{kind}.py"
        for kind in ("backward_error", "check", "exception", "freed_graph", "inplace", "no_graph")
    },
}
KINDS = [*EXAMPLES, "device_fault"]


def stored(kind):
    return json.loads((FOLDER / f"{kind}.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_it_opens_whole_and_reads_as_it_did(kind):
    report = Report.from_dict(stored(kind))
    assert report.to_dict() == stored(kind) and stored(kind)["kind"] == kind
    assert f"{report}\n" == (FOLDER / f"{kind}.txt").read_text(encoding="utf-8")


def test_the_command_line_shows_it_as_text_and_as_lint():
    show = ["-m", "torchblame", "--show", FOLDER / "inplace.json"]
    assert python(*show).stdout == (FOLDER / "inplace.txt").read_text(encoding="utf-8")
    first = json.loads(python(*show, "--format", "lint").stdout.splitlines()[0])
    assert (first["name"], first["line"]) == ("inplace", stored("inplace")["blame"]["line"])


def fields_of(value, path=""):
    """The path and the type of each value in some JSON."""
    if isinstance(value, dict):
        return {each for key, item in value.items() for each in fields_of(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, list)}.union(*(fields_of(item, f"{path}[]") for item in value))
    return {(path, type(value))}


@pytest.mark.parametrize("kind", EXAMPLES)
def test_a_new_report_has_only_gained_fields(kind, tmp_path):
    script, flags = ROOT / "examples" / EXAMPLES[kind], ("--on-finding", "raise")
    old, new = stored(kind), run_watched(script, launcher=flags, cwd=tmp_path)[1]
    old.pop("evidence", None)  # The reference says that its layout may change.
    assert (new["version"], new["kind"], new["code"]) == (1, kind, old.get("code"))
    assert fields_of(old) <= fields_of(new)
    for field in ("line", "phase", "module", "step"):
        assert new["blame"][field] == old["blame"][field]
