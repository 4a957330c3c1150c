"""Checkpoints that do not fit their model."""

import gc
import io

import pytest
import torch
from torch import nn

from support import failure_of, mark_at, marks_of, text_of


@pytest.fixture(autouse=True)
def no_earlier_wrappers():
    """A wrapping line is named only while one living wrapper has the keys."""
    gc.collect()


def build(width=3):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width))  # <- built


def compiled(model):
    return torch.compile(model, backend="eager")


def with_compiled_layer(model):
    model[0] = compiled(model[0])
    return model


@pytest.mark.parametrize(
    ("wrap", "part"),
    [(nn.DataParallel, "module"), (compiled, "_orig_mod"), (with_compiled_layer, "_orig_mod")],
)
def test_a_name_that_a_wrapper_has_added_is_found_on_either_side(wrap, part):
    saved = failure_of(lambda: build().load_state_dict(wrap(build()).state_dict()))
    assert f'of the checkpoint would match without "{part}."' in text_of(saved)
    model = failure_of(lambda: wrap(build()).load_state_dict(build().state_dict()))
    assert f'of the model would match without "{part}."' in text_of(model)


def test_keys_that_differ_otherwise_get_no_cause():
    other = nn.ModuleDict({"module": nn.Linear(2, 3)})
    report = failure_of(lambda: build().load_state_dict(other.state_dict()))
    assert report["evidence"]["error"]["wrapped_keys"] is None and report["help"] == []


def test_a_changed_size_leads_to_its_layer():
    saved = build().state_dict()
    report = failure_of(lambda: build(5).load_state_dict(saved))
    assert marks_of(report, "operand_origin") == ["built"]
    assert "[3, 2]" in report["blame"]["label"] and "[5, 2]" in report["blame"]["label"]


@pytest.mark.parametrize("nests", [False, True])
def test_a_checkpoint_leads_to_the_lines_that_saved_and_wrapped_it(nests):
    def program():
        buffer = io.BytesIO()
        wrapped = nn.DataParallel(build())  # <- wrapped
        state = wrapped.state_dict()
        torch.save({"model": state, "epoch": 1} if nests else state, buffer)  # <- saved
        torch.save(nn.Linear(1, 1).state_dict(), io.BytesIO())
        loaded = torch.load(io.BytesIO(buffer.getvalue()))
        build().load_state_dict(loaded["model"] if nests else loaded)

    assert list(map(mark_at, failure_of(program)["related"])) == ["saved", "wrapped"]


def test_a_wrapped_model_leads_to_the_line_that_wrapped_it():
    def program():
        state = nn.Linear(2, 2).state_dict()
        torch.save(state, io.BytesIO())
        wrapped = nn.DataParallel(nn.Linear(2, 2))  # <- wrapped
        wrapped.load_state_dict(state)

    assert list(map(mark_at, failure_of(program)["related"])) == ["wrapped"]
