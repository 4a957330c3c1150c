"""Under ``max_skips="auto"``, a program that deals with a bad step goes on, and no other does."""

import contextlib
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchblame
from support import failure_of, mark_at, related_marks, run_watched, write_script
from support.loops import STEPS, Loop, raised_by
from torchblame import AnomalyError, Report


def replaces(loop):
    for loss in loop.losses():
        loop.model.zero_grad(), loss.backward()
        for each in loop.parameters:
            each.grad = each.grad.nan_to_num()
        loop.optimizer.step() if loop.optimizer else loop.descend_by_hand()


def replaces_in_a_hook(loop):
    for each in loop.parameters:
        each.register_hook(torch.nan_to_num)
    plain(loop)


def checks_the_norm(loop):
    for loss in loop.losses():
        loss.backward()
        if nn.utils.clip_grad_norm_(loop.parameters, 1.0) < 1e9:
            loop.optimizer.step() if loop.optimizer else loop.descend_by_hand()
        loop.model.zero_grad(set_to_none=False)


def lets_torch_check_the_norm(loop):
    for loss in loop.losses():
        loop.model.zero_grad(), loss.backward()
        with contextlib.suppress(RuntimeError):
            nn.utils.clip_grad_norm_(loop.parameters, 1.0, error_if_nonfinite=True)
            loop.optimizer.step()


def compares_a_number_with_itself(loop):
    for loss in loop.losses():
        loop.model.zero_grad(), loss.backward()
        if (value := loss.item()) and value != value:
            break
        loop.optimizer.step()


def checks_a_number(loop):
    for loss in loop.losses():
        loop.model.zero_grad(), loss.backward()
        if math.isfinite(loss.item() + loop.model.bias.grad.item()):
            loop.optimizer.step() if loop.optimizer else loop.descend_by_hand()


def checks_in_a_helper(loop):
    def backward(loss):
        loop.model.zero_grad(), loss.backward()
        return loss.item()

    def is_usable(value):
        return math.isfinite(value)

    for loss in loop.losses():
        if is_usable(backward(loss)):
            loop.descend_by_hand()


def checks_the_loss_first(loop):
    for loss in loop.losses():
        is_fine = loss.isfinite()
        loop.model.zero_grad(), loss.backward()
        if is_fine:
            loop.optimizer.step()


def accumulates_and_then_tests(loop):
    for loss in loop.losses():
        loss.backward()
        if loop.reached % 2 == 1:
            if not loop.model.bias.grad.isnan().any():
                loop.optimizer.step()
            loop.optimizer.zero_grad()


def plain(loop):
    for loss in loop.losses():
        loop.model.zero_grad()
        loss.backward()
        loop.optimizer.step()  # <- step


def prints(loop):
    for loss in loop.losses():
        loop.model.zero_grad()
        loss.backward()  # <- backward
        print(loss.item(), loop.model.weight.grad, f"{loop.model.bias.grad[0]:.2f}")


def descends_by_hand(loop):
    for loss in loop.losses():
        loop.model.zero_grad(), loss.backward(), loss.isfinite()
        loop.descend_by_hand()


def steps_with_a_closure(loop):
    def closure():
        loop.optimizer.zero_grad()
        loss = loop.loss()
        loss.backward()
        return loss

    for loop.reached in range(STEPS):
        loop.optimizer.step(closure)  # <- step


class Guarded(torch.optim.SGD):
    def step(self, closure=None):
        if all(each.grad.isfinite().all() for each in self.param_groups[0]["params"]):
            super().step()


class Unguarded(torch.optim.SGD):
    def step(self, closure=None):
        super().step()


def caches_gradients(loop):
    for loss in loop.losses():
        features = loop.model(torch.ones(2))
        cached = features.detach().requires_grad_()
        loop.optimizer.zero_grad(), (loss + cached.sum()).backward()
        again = loop.loss() * loop.model(torch.ones(2, 2))
        again.backward(cached.grad.expand(2, 1))
        if loss.isfinite():
            loop.optimizer.step()


def with_a_guarding_hook(parameters, lr):
    optimizer = torch.optim.SGD(parameters, lr)
    optimizer.register_step_pre_hook(
        lambda *_: [each.grad.nan_to_num_() for each in parameters] and None
    )
    return optimizer


@pytest.mark.parametrize("bad", [(0,), (1, 2, 3), (STEPS - 1,)], ids=["first", "several", "last"])
@pytest.mark.parametrize(
    ("program", "options"),
    [
        (replaces, {}),
        (replaces, {"fault": "both"}),
        (replaces, {"optimizer": None}),
        (replaces_in_a_hook, {"fault": "both"}),
        (checks_the_norm, {}),
        (checks_the_norm, {"optimizer": None}),
        (lets_torch_check_the_norm, {}),
        (compares_a_number_with_itself, {"fault": "loss"}),
        (checks_a_number, {}),
        (checks_a_number, {"fault": "loss"}),
        (checks_a_number, {"optimizer": None}),
        (checks_in_a_helper, {"fault": "both", "optimizer": None}),
        (checks_the_loss_first, {"fault": "loss"}),
        (checks_the_loss_first, {"fault": "both"}),
        (accumulates_and_then_tests, {}),
        (caches_gradients, {"fault": "both"}),
        (plain, {"optimizer": Guarded}),
        (plain, {"optimizer": with_a_guarding_hook}),
    ],
)
def test_a_program_that_deals_with_it_ends_as_unwatched_and_is_logged_once(
    program, options, bad, caplog
):
    unwatched = Loop(bad=bad, **options)
    program(unwatched)
    with torchblame.detect_anomaly(max_skips="auto"):
        watched = Loop(bad=bad, **options)
        program(watched)
    assert watched.is_finite() and torch.equal(watched.model.weight, unwatched.model.weight)
    (record,) = caplog.records
    assert "The run goes on" in record.message and "# <- blame" in record.message


@pytest.mark.parametrize("fault", ["gradient", "loss", "both"])
@pytest.mark.parametrize("program", [plain, steps_with_a_closure])
def test_it_is_raised_before_one_of_torchs_optimizers_uses_it(program, fault, caplog):
    loop, report = raised_by(program, {"fault": fault})
    assert loop.reached == 2 and loop.is_finite() and not caplog.records
    assert "step" in related_marks(report) and "The weights are intact." in report["notes"][-1]
    assert report["message"].startswith("the gradient" if fault == "gradient" else "the loss")


@pytest.mark.parametrize(
    ("program", "options"),
    [(descends_by_hand, {"optimizer": None}), (plain, {"optimizer": Unguarded})],
)
def test_it_is_raised_once_other_code_has_written_it_to_a_weight(program, options):
    loop, report = raised_by(program, options)
    assert loop.reached <= 3 and "The weights are damaged" in report["notes"][-1]


def test_a_step_on_a_bad_loss_is_not_forgiven_because_the_loss_was_tested():
    loop, _ = raised_by(descends_by_hand, {"fault": "loss", "optimizer": None})
    assert loop.reached == 3


@pytest.mark.parametrize(("bad", "reached"), [(2, 3), (STEPS - 1, STEPS - 1)])
@pytest.mark.parametrize("fault", ["gradient", "loss"])
def test_printing_is_no_test_so_it_is_raised_at_the_next_backward_or_the_end(fault, bad, reached):
    loop, report = raised_by(prints, {"fault": fault, "bad": (bad,), "optimizer": None})
    assert loop.reached == reached
    assert "not usable" not in report["notes"][-1] or bad == STEPS - 1


def test_a_loop_that_never_recovers_is_raised_after_50_steps():
    def skips(loop):
        for loss in loop.losses(1000):
            loop.optimizer.zero_grad(), loss.backward()
            if loss.isfinite():
                loop.optimizer.step()

    loop, report = raised_by(skips, {"fault": "both", "bad": {*range(49), *range(50, 1000)}})
    assert loop.reached == 100 and "not recovered in 50 bad calls" in report["notes"][-1]


def test_a_loop_that_repairs_every_step_is_never_stopped():
    with torchblame.detect_anomaly(max_skips="auto"):
        loop = Loop(bad=range(200), optimizer=None)
        for loss in loop.losses(200):
            loop.model.zero_grad(), loss.backward()
            for each in loop.parameters:
                each.grad[each.grad.isnan()] = 1.0
            loop.descend_by_hand()
    assert loop.is_finite()


def test_a_line_search_may_meet_bad_points():
    def fit():
        torch.manual_seed(0)
        rows = torch.randn(90, 4) * torch.tensor([1.0, 3.0, 20.0, 300.0])
        classes = (rows / rows.std(0))[:, :3].argmax(1, keepdim=True)
        weight, trials = torch.zeros(4, 3, requires_grad=True), []
        optimizer = torch.optim.LBFGS([weight], max_iter=25, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            trials.append(loss := -(rows @ weight).softmax(1).gather(1, classes).log().mean())
            loss.backward()
            return loss

        optimizer.step(closure)
        return weight.tolist(), all(each.isfinite() for each in trials)

    expected = fit()
    with torchblame.detect_anomaly(max_skips="auto"):
        assert fit() == expected and not expected[1]


def objective(at):
    x = torch.tensor(at, requires_grad=True)
    value = x.sqrt()  # <- blame
    value.backward()
    return value, x.grad


def test_freeing_a_leaf_is_not_dealing_with_its_gradient():
    report = failure_of(lambda: objective(-1.0)[1].abs(), raises=AnomalyError, max_skips="auto")
    assert mark_at(report["blame"]) == "blame"


def test_an_objective_that_makes_its_own_leaf_may_be_tested_by_its_caller(caplog):
    with torchblame.detect_anomaly(max_skips="auto"):
        for at in (1.0, -1.0, 4.0):
            value, gradient = objective(at)
            assert math.isfinite(value.item()) == (at > 0)
    assert gradient == 0.25 and len(caplog.records) == 1


def slope(at):
    x = torch.tensor(at, requires_grad=True)
    root = x.sqrt()  # <- blame
    return torch.autograd.grad(root, x)[0]


@pytest.mark.parametrize(
    "program",
    [
        lambda: [slope(at) for at in (0.0, 0.0, 1.0)],
        lambda: slope(0.0) < 1,
        lambda: math.isinf(slope(0.0).item()),
    ],
    ids=["goes on", "compares", "tests a number"],
)
def test_a_result_of_grad_is_forgiven(program, caplog):
    with torchblame.detect_anomaly(max_skips="auto"):
        program()
    assert len(caplog.records) == 1


def descends_along_the_slope():
    weight = torch.ones((), requires_grad=True)
    with torch.no_grad():
        weight -= torch.enable_grad()(slope)(0.0)
    slope(1.0)


@pytest.mark.parametrize(
    "program",
    [
        lambda: print(slope(0.0), slope(0.0).item()),
        lambda: [slope(0.0).isinf() for _ in range(60)],
        descends_along_the_slope,
    ],
    ids=["prints", "never recovers", "reaches a weight"],
)
def test_a_result_of_grad_is_raised(program):
    assert mark_at(failure_of(program, raises=AnomalyError, max_skips="auto")["blame"]) == "blame"


def test_the_loss_of_a_batch_with_no_rows_is_forgiven_but_not_an_empty_selection(caplog):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())

    def step(rows, chosen):
        scores = model(torch.ones(rows, 2))[chosen]
        F.cross_entropy(scores, torch.zeros(len(scores), dtype=torch.long)).backward()
        optimizer.step()

    with torchblame.detect_anomaly(max_skips="auto"):
        step(0, ...)
    assert "the batch had no rows" in caplog.text
    report = failure_of(step, 3, torch.zeros(3, dtype=torch.bool), max_skips="auto")
    assert report["message"].endswith("a mean over no values")


def test_a_held_alarm_keeps_its_step_and_batch_and_no_tensor():
    def program():
        loop = Loop(optimizer=None)
        for index, loss in enumerate(loop.losses()):
            with torchblame.step(index=index, batch={"index": index}):
                loop.model.zero_grad(), loss.backward()
            storage = torch.multiprocessing.reductions.StorageWeakRef(
                loop.model.weight.grad.untyped_storage()
            )
            loop.model.zero_grad()
            assert storage.expired()

    report = failure_of(program, raises=AnomalyError, max_skips="auto")
    assert "batch: {'index': 2}" in report["notes"]


def test_under_warn_a_program_may_restore_its_weights():
    loop = Loop()
    saved = copy.deepcopy(loop.model.state_dict())
    with (
        pytest.warns(torchblame.AnomalyWarning) as caught,
        torchblame.detect_anomaly(on_anomaly="warn", max_skips="auto"),
    ):
        plain(loop)
        loop.model.load_state_dict(saved)
    assert len(caught) == 1


@pytest.mark.parametrize(("ending", "status"), [("assert loss.isfinite()", 1), ("exit(3)", 3)])
def test_a_program_that_fails_over_a_held_alarm_gets_its_report(tmp_path, ending, status):
    script = write_script(tmp_path, f"""
        import torch
        loss = torch.zeros((), requires_grad=True).log()  # <- blame
        loss.backward()
        {ending}
    """)  # fmt: skip
    done, report = run_watched(script)
    assert (done.returncode, report["kind"]) == (status, "non_finite")
    assert mark_at(report["blame"]) == "blame" and str(Report.from_dict(report)) in done.stderr
    assert ("AssertionError" in done.stderr) == (status == 1)


def test_a_step_on_the_cached_gradient_of_a_bad_loss_is_not_taken_for_a_skipped_one():
    def caches_and_steps(loop):
        for loop.reached in range(STEPS):
            with torch.no_grad():
                cached = loop.model(torch.ones(2, 2))
            offset = torch.tensor(0.0 if loop.is_bad() else 1.0).log()  # <- blame
            loss = cached.requires_grad_().sum() + offset
            loss.item(), loss.backward()
            loop.model(torch.ones(2, 2)).backward(cached.grad)
            loop.optimizer.step(), loop.optimizer.zero_grad()

    assert raised_by(caches_and_steps, {})[0].reached == 2


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
def test_the_bad_input_of_grad_is_no_damaged_weight(scan, caplog):
    with torchblame.detect_anomaly(max_skips="auto", scan=scan):
        for scale in (1.0, 0.0, 1.0):
            point = (torch.zeros(3) / scale).requires_grad_()
            torch.autograd.grad(point.sin().sum(), point)
            torch.ones(1, requires_grad=True).sum().backward()
    (record,) = caplog.records
    assert "the result of grad() is NaN" in record.message


@pytest.mark.parametrize("fault", ["loss", "both"])
def test_a_table_that_max_norm_rescales_has_not_been_stepped(fault, caplog):
    with torchblame.detect_anomaly(max_skips="auto"):
        loop, table = Loop(fault), nn.Embedding(STEPS, 4, max_norm=0.1)
        for loss in loop.losses():
            total = loss + table(torch.tensor(loop.reached)).sum()
            loop.optimizer.zero_grad(), table.zero_grad(), total.backward()
            if total.isfinite():
                loop.optimizer.step()
    (record,) = caplog.records
    assert "The run goes on" in record.message


def test_an_input_whose_buffer_is_filled_again_has_not_been_stepped(caplog):
    with torchblame.detect_anomaly(max_skips="auto"):
        loop, buffer = Loop("loss"), torch.zeros(2)
        for loss in loop.losses():
            data = buffer.normal_().detach().requires_grad_()
            loop.optimizer.zero_grad(), (loss + loop.model(data).sum()).backward()
            if loss.isfinite():
                loop.optimizer.step()
    (record,) = caplog.records
    assert "The run goes on" in record.message


def count_of_bad_gradients(train):
    report = failure_of(train, raises=AnomalyError, max_skips="auto")
    return next(note for note in report["notes"] if "not usable" in note)


def test_a_sparse_gradient_is_counted_like_any_other():
    def train():
        model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        (model(torch.arange(4)) * 0).sqrt().sum().backward()
        optimizer.step()

    assert "3 of 3 gradients" in count_of_bad_gradients(train)


def test_gradients_of_another_call_are_counted_once_clipping_has_spoiled_them():
    def train():
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model(torch.ones(2)).sum().backward()
        (model[0](torch.ones(2)) * 0).sqrt().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    assert "4 of 4 gradients" in count_of_bad_gradients(train)
