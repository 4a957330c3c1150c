"""A second run does no harm, and never gives a false line."""

import contextlib
import gc
import itertools
import time
import warnings

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import torchblame
from support import failure_of, mark_at, text_of
from support.compiled import WIDTH, Logarithm, Root, Scaled, alarm_of, aot_eager, healthy, with_row
from torchblame._graphs import interpreter, second_run


def why_no_line(report):
    assert mark_at(report["blame"]) == "call", text_of(report)
    assert "replay" not in text_of(report)
    return report["evidence"]["birth"]["second_run"]


@pytest.fixture
def second_runs(monkeypatch):
    def counted(graph, values, storages, stack, how, backward):
        runs.append(how)
        return original(graph, values, storages, stack, how, backward)

    runs, original = [], second_run.run_graph
    monkeypatch.setattr(second_run, "run_graph", counted)
    return runs


class Policy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(0.2))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum()
        return super().forward(x).masked_fill(torch.arange(WIDTH) == 3, -torch.inf)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_weights_statistics_generators_hooks_and_graphs_are_left_alone(backend, scan, second_runs):
    def run(scope):
        torch.compiler.reset()
        counters.clear()
        torch.manual_seed(0)
        model, hooked = Policy(), []
        model[0].weight.register_hook(lambda _: hooked.append(1))
        compiled, optimizer = (
            torch.compile(model, backend=backend),
            torch.optim.SGD(model.parameters(), 0.1),
        )
        with scope:
            for _ in range(4):
                logits = compiled(healthy())
                F.cross_entropy(logits, torch.zeros(3, dtype=torch.long)).backward()
                optimizer.step()
        state = [each.tolist() for each in model.state_dict().values()]
        return (
            state,
            torch.rand(1).item(),
            hooked,
            dict(counters["stats"]),
            dict(counters["graph_break"]),
        )

    assert run(torchblame.detect_anomaly(scan=scan)) == run(torch.enable_grad())
    assert "written" in second_runs or scan == "at_backward"  # That runs only what has done harm.


def test_a_healthy_call_is_not_run_again_and_routine_masks_seldom_are(second_runs, monkeypatch):
    def slow(*args):
        time.sleep(0.2)
        return counted(*args)

    counted = second_run.run_graph
    monkeypatch.setattr(second_run, "run_graph", slow)
    with torchblame.detect_anomaly(on_finding="off"):
        logarithm = aot_eager(Logarithm())
        logarithm(healthy()).sum().backward()
        assert second_runs == []
        for _ in range(30):
            logarithm(with_row(0.0))
        assert second_runs == ["written"] * 3
        with pytest.raises(torchblame.AnomalyError) as caught:
            logarithm(with_row(-1.0)).sum().backward()
            torchblame.flush()
    assert mark_at(torchblame.report_of(caught.value).to_dict()["blame"]) == "blame"


def test_no_input_outlives_the_use_that_the_program_has_for_it(scan):
    def block(x):
        x = x * 2
        inputs.append(StorageWeakRef(x.untyped_storage()))
        return compiled(x)

    def alive():
        return sum(not each.expired() for each in inputs)

    inputs, compiled = [], aot_eager(lambda x: (x + 1).tanh())
    with torchblame.detect_anomaly(scan=scan):
        x = healthy().requires_grad_()
        kept = [checkpoint(block, x, use_reentrant=False)]
        assert alive() == 0
        kept.append(block(kept[0]))
        kept[-1].sum().backward()
        block(x)
        with torch.no_grad():
            kept.append(block(x))
        assert alive() == 0


def test_the_inputs_that_are_held_have_a_budget():
    inputs, compiled = [], aot_eager(lambda x: x + 1)
    with torchblame.detect_anomaly():
        x = torch.ones(1 << 20, requires_grad=True)
        for _ in range(32):
            x = x * 2
            inputs.append(StorageWeakRef(x.untyped_storage()))
            x = compiled(x)
        assert 0 < sum(not each.expired() for each in inputs) * x.nbytes <= 48 << 20


calls = []


@torch.library.custom_op("second_runs::counted", mutates_args=())
def counted_op(x: torch.Tensor) -> torch.Tensor:
    calls.append(1)
    return x.clone()


counted_op.register_fake(torch.empty_like)


def test_a_custom_op_is_not_called_again(scan):
    class Counting(Logarithm):
        def forward(self, x):
            return super().forward(counted_op(x))

    calls.clear()
    assert (why_no_line(alarm_of(Counting, -1.0, scan=scan)), len(calls)) == ("calls_other_code", 3)


def test_a_function_that_is_allowed_in_the_graph_is_not_called_again():
    @torch.compiler.allow_in_graph
    def noted(x):
        return x + 0

    class Noting(Logarithm):
        def forward(self, x):
            return super().forward(noted(x))

    assert why_no_line(alarm_of(Noting, -1.0)) == "calls_other_code"


def test_a_collective_is_not_run_again():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    class Sharing(Logarithm):
        def forward(self, x):
            total = torch.ones(1)
            torch.distributed.all_reduce(total)
            return super().forward(x), total

    def prepare(model):
        compiled = aot_eager(model, fullgraph=True)
        return lambda x: compiled(x)[0]  # <- call

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        assert why_no_line(alarm_of(Sharing, -1.0, prepare)) == "communicates"
    finally:
        torch.distributed.destroy_process_group()


def test_a_write_that_was_not_foreseen_stops_the_run(monkeypatch):
    class Counting(Logarithm):
        def forward(self, x):
            count.add_(1)
            return super().forward(x)

    count = torch.zeros(())
    monkeypatch.setattr("torchblame._graphs.vetting.use_of", lambda _: "read")
    assert (why_no_line(alarm_of(Counting, -1.0)), count.item()) == ("overwrites", 3)


def test_an_input_that_the_program_has_changed_since_is_not_trusted():
    def prepare(model):
        compiled = aot_eager(lambda x: (x + model.gain / model.gain).sqrt())

        def forward(x):
            result = compiled(x)  # <- call
            x.fill_(-5)
            return result

        return forward

    assert why_no_line(alarm_of(Scaled, -1.0, prepare)) == "overwrites"


def miscompiled(spoil):
    def compiler(graph, _):
        def run(inputs):
            first, *rest = graph(*inputs)
            return [
                spoil(first) if first.shape == (3, WIDTH) and inputs[1].min() < 1 else first,
                *rest,
            ]

        run._boxed_call = True
        return run

    backend = aot_autograd(
        fw_compiler=compiler, bw_compiler=lambda graph, _: make_boxed_func(graph)
    )
    return lambda model: torch.compile(model, backend=backend)


def test_a_nan_that_only_the_compiled_graph_has_is_called_that():
    report = alarm_of(Logarithm, 0.5, miscompiled(lambda result: result * torch.nan))
    assert why_no_line(report) == "finite" and "only when compiled" in text_of(report)
    assert "in a tensor that the compiled graph wrote" in report["blame"]["label"]


def test_a_graph_that_draws_is_not_called_finite_on_no_evidence():
    class Drawing(Scaled):
        def forward(self, x):
            return self.gain * x + torch.rand_like(x)

    report = alarm_of(Drawing, 0.5, miscompiled(lambda result: result * torch.nan))
    assert why_no_line(report) == "finite_with_other_numbers"


def test_other_bad_values_give_no_line():
    report = alarm_of(Logarithm, -1.0, miscompiled(lambda result: result.roll(1, 0)))
    assert why_no_line(report) == "differed"


def test_a_run_that_would_take_too_much_memory_is_given_up(monkeypatch):
    left = itertools.cycle([1000, 10])
    monkeypatch.setattr(interpreter, "_BYTES_BETWEEN_LOOKS", 0)
    monkeypatch.setattr(interpreter, "_memory_left", lambda: next(left))
    assert why_no_line(alarm_of(Root, 0.0)) == "out_of_memory"


def test_an_interface_of_torch_that_has_changed_leaves_the_call_to_blame(monkeypatch, own_errors):
    monkeypatch.setattr("torchblame._graphs.tracing.module_of", lambda frame: frame.no_such_thing)
    assert why_no_line(alarm_of(Logarithm, -1.0)) is None
    assert own_errors()


def test_a_failure_inside_autocast_leaves_no_autocast_behind():
    def pick(x, index):
        with torch.autocast("cpu"):
            return (x @ x.T)[index]

    report = failure_of(aot_eager(pick), healthy(), torch.tensor([9]))
    assert "9" in report["blame"]["label"] and not torch.is_autocast_enabled("cpu")
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_a_compiled_optimizer_gets_no_false_sentence():
    def program():
        weight = torch.ones(2, requires_grad=True)
        optimizer = torch.optim.Adam([weight], eps=0.0)
        step = aot_eager(lambda: optimizer.step())  # <- call
        for _ in range(2):
            weight[0].backward()
            step()

    report = failure_of(program)
    assert why_no_line(report) == "overwrites"
    assert "fused" not in text_of(report) and "has changed" not in text_of(report)


def test_a_warning_that_has_been_shown_is_not_shown_again():
    compiled = aot_eager(Logarithm())
    with warnings.catch_warnings(record=True) as shown, torchblame.detect_anomaly():
        compiled(healthy())
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        for _ in range(3):
            warnings.warn("once", stacklevel=1)
            compiled(with_row(0.0))
        assert warnings.filters == filters
    assert [str(each.message) for each in shown].count("once") == 1


def test_the_tensors_of_a_run_that_has_failed_are_freed_at_once():
    gc.collect()
    gc.disable()
    try:
        with torchblame.detect_anomaly():
            pick, x = aot_eager(lambda x, index: (x + 1)[index]), healthy()
            pick(x, torch.tensor([0]))
            gc.collect()
            alive = StorageWeakRef(x.untyped_storage())
            with contextlib.suppress(IndexError):
                pick(x, torch.tensor([9]))
            del x
            assert alive.expired()
    finally:
        gc.enable()


def test_a_fault_at_which_a_scaler_gives_up_has_the_line_of_its_first_steps(monkeypatch):
    def slow(*args):
        time.sleep(0.2)
        return original(*args)

    def program():
        model, scaler = aot_eager(Root()), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(100):
            optimizer.zero_grad()
            scaler.scale(model(with_row(0.0)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()

    original = second_run.run_graph
    monkeypatch.setattr(second_run, "run_graph", slow)
    report = failure_of(program, max_skips="auto", on_finding="off")
    assert mark_at(report["blame"]) == "blame" and "not known for certain" in report["message"]
    assert "an earlier call" in text_of(report) and "every_op" not in text_of(report)
