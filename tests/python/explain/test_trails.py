"""Trails that must not stop one step short, nor at a line that only passes a call on."""

import importlib

import numpy as np
import torch
from torch import nn

from support import failure_of, mark_at, marks_of, python, text_of, write_script


def test_a_promotion_comes_before_its_constant():
    def program():
        scale = torch.from_numpy(np.ones(4))  # <- constant
        x = torch.ones(5, 4) * scale  # <- promotion
        nn.Linear(4, 2)(x.relu() + torch.ones(5, 4, requires_grad=True))

    assert list(map(mark_at, failure_of(program)["related"][:2])) == ["promotion", "constant"]


def test_wide_data_that_meets_a_narrow_constant_is_no_promotion():
    def program():
        x = torch.from_numpy(np.ones((5, 4)))  # <- data
        nn.Linear(4, 2)(x - torch.ones(4))

    report = failure_of(program)
    assert mark_at(report["related"][0]) == "data" and marks_of(report, "promotion") == []


def test_a_size_in_another_dimension_is_pointed_out():
    report = failure_of(lambda: nn.Conv1d(4, 2, 1)(torch.ones(3, 7, 4)))
    assert "has the 4 in dimension 2" in report["help"][0]
    assert failure_of(lambda: nn.Conv1d(4, 2, 1)(torch.ones(3, 7, 5)))["help"] == []


def test_only_a_difference_from_one_is_put_down_to_a_rounded_sigmoid():
    def program(top, logit):
        chance = torch.full((2,), logit, requires_grad=True).sigmoid()  # <- sigmoid
        (top - chance).log().sum().backward()

    assert marks_of(failure_of(program, 1, 30.0), "underflow") == ["sigmoid"]
    assert marks_of(failure_of(program, 0.5, 0.0), "underflow") == []


def test_what_a_failed_op_has_half_written_is_not_given_as_its_input():
    report = failure_of(lambda: torch.zeros(2).index_add_(0, torch.tensor([0, 2]), torch.ones(2)))
    assert report["facts"][0] == "input: float32[2] cpu"


LIBRARY = """
import torch
import torch.nn.functional as F

class Image(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs)

def score(x, y):
    return F.cross_entropy(x, y)  # <- library

def fit(x, y):
    try:
        return score(x, y)
    except Exception as error:
        raise error.with_traceback(None) from None
"""


def library_in(folder, monkeypatch, name):
    (folder / "site-packages").mkdir()
    write_script(folder / "site-packages", LIBRARY, name + ".py")
    monkeypatch.syspath_prepend(folder / "site-packages")
    return importlib.import_module(name)


def test_a_packages_tensor_subclass_is_not_blamed_for_passing_a_call_on(tmp_path, monkeypatch):
    library = library_in(tmp_path, monkeypatch, "imaging")

    def program():
        x = torch.zeros(2, requires_grad=True).as_subclass(library.Image)
        y = x.log()  # <- blame
        y.sum().backward()

    report = failure_of(program)
    assert mark_at(report["blame"]) == "blame" and "imaging.py" not in text_of(report)


def test_a_line_that_a_library_has_hidden_is_still_blamed(tmp_path, monkeypatch):
    library = library_in(tmp_path, monkeypatch, "tidying")
    report = failure_of(lambda: library.fit(torch.ones(1, 2), torch.tensor([2])))
    assert mark_at(report["blame"]) == "library"


def test_a_childs_failure_keeps_its_message(tmp_path):
    source = """
    import torch.multiprocessing as mp

    def run(rank):
        raise ValueError("the settings have no rate")

    if __name__ == "__main__":
        mp.start_processes(run, start_method="fork")
    """
    done = python("-m", "torchblame", write_script(tmp_path, source))
    assert "a child process has failed: ValueError: the settings have no rate" in done.stderr
