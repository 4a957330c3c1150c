"""A report's sentences come from its typed fields, and from nothing else."""

import copy
import json

import pytest
import torch

import torchblame
from support import ROOT, failure_of
from support.faults import FAULTS
from torchblame._extension import C

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

EXAMPLES = sorted(ROOT.glob("examples/errors/*.py"))


def without_prose(report):
    bare = json.loads(json.dumps(report, allow_nan=False))
    for field in ("message", "facts", "notes", "help"):
        del bare[field]
    for place in (bare["blame"], *bare["related"]):
        del place["label"]
    return bare


@pytest.mark.parametrize("name", FAULTS)
def test_the_fields_alone_give_the_report_of_an_alarm_again(name):
    report = failure_of(FAULTS[name].program, "cpu")
    assert C.make_report(without_prose(report)) == report


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_fields_alone_give_the_report_of_an_error_again(path):
    report = failure_of(exec, compile(path.read_text(), path, "exec"), {})
    assert report["kind"] == path.stem and C.make_report(without_prose(report)) == report


def test_a_changed_field_changes_its_sentence():
    report = failure_of(lambda: torchblame.check_finite(torch.zeros(1).log()))
    assert report["evidence"]["birth"]["cause"] == "log_of_zero"
    changed = copy.deepcopy(report)
    changed["evidence"]["birth"]["cause"] = "log_of_negative"
    assert C.make_report(changed)["message"].endswith("from the log of a negative number")


def test_a_stored_report_opens_whatever_a_later_release_keeps_as_evidence():
    report = failure_of(lambda: torchblame.check(torch.tensor(False)))
    later = {**report, "evidence": ["anything"]}
    assert str(torchblame.Report.from_dict(later)) == str(torchblame.Report.from_dict(report))


def test_a_misspelt_field_of_a_diagnosis_is_an_error():
    diagnosis = without_prose(failure_of(lambda: torchblame.check(torch.tensor(False))))
    diagnosis["evidence"]["trainabel"] = {"count": 0, "total": 1}
    with pytest.raises(ValueError, match=r"report\.evidence\.trainabel must be a known field"):
        C.make_report(diagnosis)
