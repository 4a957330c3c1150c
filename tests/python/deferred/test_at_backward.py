"""The scheme of a GPU, on the CPU: results are read only in a bad step."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchblame
from support import alarms_of, failure_of, mark_at, pass_scanned_steps, related_marks
from support.faults import FAULTS, HEALTHY
from torchblame import AnomalyError, Report

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def past_the_first_steps():
    pass_scanned_steps()


def late_failure_of(program, *args, raises=AnomalyError, **options):
    return failure_of(program, *args, raises=raises, scan="at_backward", **options)


def way_of(report):
    return report["evidence"]["birth"]["way"]


def lost(*values):
    """Data that cannot be had again once it has been freed."""
    return torch.from_numpy(torch.tensor(values).repeat(200).numpy().copy())


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault(name):
    report = late_failure_of(FAULTS[name].program, "cpu")
    text = str(Report.from_dict(report))
    FAULTS[name].verify(report, text)
    assert FAULTS[name].says in text, text


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    assert alarms_of(HEALTHY[name], "cpu", scan="at_backward") == []


def test_lines_whose_results_are_gone_are_candidates():
    def program():
        shifted = lost(1.0, -3.0) * 2  # <- also
        logs = shifted.log()  # <- blame
        del shifted
        (logs * torch.ones((), requires_grad=True)).sum().backward()

    report = late_failure_of(program)
    assert (way_of(report), mark_at(report["blame"])) == ("candidate", "blame")
    assert "2 candidates" in report["message"] and "also" in related_marks(report)
    assert "candidate" in report["blame"]["label"] and "every_op" in report["help"][0]


def test_the_step_after_a_bad_one_has_every_op_scanned():
    def program():
        for _ in range(2):
            logs = (lost(1.0, -3.0) * 2).log()
            (logs * torch.ones((), requires_grad=True)).sum().backward()

    ways = [way_of(each.to_dict()) for each in alarms_of(program, scan="at_backward")]
    assert ways == ["candidate", "computed"]


def test_a_large_result_of_an_earlier_step_is_not_said_to_come_from_outside():
    def program():
        w = torch.ones((), requires_grad=True)
        table = torch.full((600, 600), -1.0).log()  # <- blame
        w.backward()
        (table * w).sum().backward()

    report = late_failure_of(program)
    assert (way_of(report), mark_at(report["blame"])) == ("candidate", "blame")
    assert not report["evidence"]["birth"]["candidates"]["is_complete"]


def test_a_recomputation_that_contradicts_what_was_found_is_not_believed():
    def program():
        x = torch.ones(2000) * 2
        x.numpy()[0] = -1
        roots = x.sqrt()
        del x
        (roots * torch.ones((), requires_grad=True)).sum().backward()

    assert way_of(late_failure_of(program)) == "candidate"


def test_recomputing_changes_nothing_that_the_program_has():
    def train(scope):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 400), nn.BatchNorm1d(400), nn.ReLU(True), nn.Dropout())
        x, own = torch.randn(8, 4), torch.Generator().manual_seed(1)
        with scope:
            noise = torch.rand(8, 400, generator=own) + torch.rand_like(x).sum()
            hidden = (model(x) * noise).sqrt()  # <- blame
            (hidden + 1).sum().backward()
        gradients = [each.grad.nan_to_num() for each in model.parameters()]
        return [x, *model.state_dict().values(), *gradients, own.get_state(), torch.get_rng_state()]

    reports = []
    watched = train(torchblame.detect_anomaly(on_anomaly=reports.append, scan="at_backward"))
    assert all(map(torch.equal, watched, train(torch.enable_grad())))
    (report,) = (each.to_dict() for each in reports)
    assert mark_at(report["blame"]) == "blame" and "sqrt at zero" in report["message"]


def test_a_bad_sample_is_named():
    def program():
        rows = torch.ones(8, 3)
        rows[5, 1] = math.nan
        w = torch.ones(3, requires_grad=True)
        for (batch,) in torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows), 2):
            (batch * w).sum().backward()

    assert late_failure_of(program)["samples"] == ["5"]


@pytest.mark.parametrize(
    "reject",
    [
        lambda p: F.binary_cross_entropy(p, torch.ones(2)),
        lambda p: torch.distributions.Normal(p, 1.0, validate_args=True),
        lambda p: torch.linalg.cholesky(p.diag()),
        lambda p: int(p.sum()),
    ],
)
def test_a_nan_that_is_rejected_has_its_birth(reject):
    def program():
        roots = torch.tensor([0.25, -1.0]).sqrt()  # <- blame
        reject(roots * 1)

    assert mark_at(late_failure_of(program, raises=Exception)["blame"]) == "blame"


def test_a_scope_that_scans_every_op_knows_what_the_outer_one_has_made():
    def program():
        logs = (-torch.ones(3)).log()  # <- blame
        with torchblame.detect_anomaly(scan="every_op"):
            (logs * torch.ones(3, requires_grad=True)).sum().backward()

    assert mark_at(late_failure_of(program)["blame"]) == "blame"


def test_a_long_run_without_backward_keeps_its_early_births():
    def program():
        x = torch.ones(2)
        logs = (-x).log()  # <- blame
        for _ in range(40_000):
            x = x * x
        torchblame.check_finite(logs + x)

    assert mark_at(late_failure_of(program)["blame"]) == "blame"


@pytest.mark.parametrize(("rows", "is_read"), [(100, True), (10_000, False)])
def test_a_large_sparse_table_is_not_read_after_its_step(rows, is_read):
    def program():
        table = nn.Embedding(rows, 64, sparse=True)
        table.weight.detach().numpy()[50] = math.nan
        table(torch.tensor([3])).sum().backward()
        torch.optim.SGD(table.parameters()).step()

    assert bool(alarms_of(program, scan="at_backward")) == is_read


def test_a_row_that_a_step_has_spoiled_is_found_by_the_loss_that_reads_it():
    def program():
        table = nn.Embedding(10_000, 64, sparse=True)
        for _ in range(2):
            (table(torch.tensor([3])) * 1e30).sum().backward()
            torch.optim.SGD(table.parameters(), lr=1e30).step()  # <- blame

    report = late_failure_of(program)
    assert "blame" in {mark_at(report["blame"]), *related_marks(report)}


@pytest.mark.parametrize("size", [4, 600_000])
def test_a_gradient_that_is_replaced_before_the_step_is_scanned(size):
    weight = nn.Parameter(torch.ones(size))

    def program():
        (weight * 0).sum().backward()
        weight.grad = weight.grad / weight.grad.norm()  # <- blame
        torch.optim.SGD([weight]).step()

    assert mark_at(late_failure_of(program, on_finding="off")["blame"]) == "blame"
    assert weight.isfinite().all()


def test_an_unknown_scan_is_refused():
    with pytest.raises(ValueError, match=r'"at_backward", got \'never\''):
        torchblame.detect_anomaly(scan="never")
