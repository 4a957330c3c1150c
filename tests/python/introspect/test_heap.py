"""The heap is searched for modules at most once for a failure, and never in a healthy run."""

import gc

import pytest
import torch
from torch import nn

import torchblame
from support import alarms_of, failure_of, text_of
from torchblame._introspect.modules import state_of


class Log(nn.Module):
    def forward(self, x):
        return (x * 0).log()


@pytest.fixture
def searches(monkeypatch):
    count, get_objects = torch.zeros((), dtype=torch.long).share_memory_(), gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: (count.add_(1), get_objects())[1])
    return count


def make_model():
    return nn.ModuleDict({"body": nn.Sequential(nn.Linear(4, 4), Log())})


def test_the_model_of_a_step_needs_no_search(searches):
    model = make_model()
    report = failure_of(torchblame.step(model)(model["body"]), torch.ones(3))
    assert report["blame"]["module"] == "body.0" and searches == 0


def test_the_same_alarm_at_each_step_needs_one_search_in_all(searches):
    model = make_model()
    reports = alarms_of(lambda: [model["body"](torch.ones(4)).sum().backward() for _ in range(5)])
    assert [each.to_dict()["blame"]["module"] for each in reports] == ["body.1"] * 5
    assert searches == 1


def test_a_failure_with_many_things_to_name_needs_one_search(searches):
    def program():
        data = torch.tensor([torch.nan] * 4)
        hidden = make_model()["body"](data * torch.ones(4, requires_grad=True))
        Log()(hidden).sum().backward()

    failure_of(program, raises=torchblame.AnomalyError)
    assert searches == 1


def test_a_storage_without_an_owner_does_not_answer_for_a_later_one_at_its_address():
    def name_in_report(weight):
        text = text_of(failure_of(lambda: weight.mul(0).sqrt().sum().backward()))
        return "weight" in text.partition("\n")[0]

    for _ in range(5):
        strays = [nn.Parameter(torch.ones(2)) for _ in range(8)]
        assert not any(map(name_in_report, strays))
        del strays
        with torchblame.detect_anomaly():
            for _ in range(4096):
                torch.ones(1)
        for weight in [nn.Parameter(torch.ones(2)) for _ in range(32)][::4]:
            owner = nn.Module()  # No earlier search has found it.
            owner.weight = weight
            assert name_in_report(weight)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_worker_whose_batches_have_a_computed_inf_never_searches(searches):
    transform = Log()
    loader = torch.utils.data.DataLoader(
        [torch.ones(2)] * 4,
        collate_fn=lambda rows: transform(rows[0]),
        num_workers=1,
        multiprocessing_context="fork",
    )
    with torchblame.detect_anomaly():
        assert all(batch.isinf().all() for batch in loader)
    assert searches == 0


def test_compiling_a_check_never_searches(searches):
    class Checked(nn.Module):
        def forward(self, x):
            torchblame.check(x > 0)
            return x + 1

    torch.compile(nn.Sequential(Checked()), backend="eager", fullgraph=True)(torch.ones(2))
    assert searches == 0


def test_a_module_that_is_half_built_has_no_state():
    whole, half_built = nn.Linear(2, 2, bias=False), nn.Module.__new__(nn.Module)
    parameters, buffers = state_of([half_built, whole])
    assert parameters[0] is whole.weight and buffers == []
