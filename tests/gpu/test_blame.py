"""A GPU gives the reports of the CPU."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore

import torchblame
from support import alarms_of, failure_of, mark_at, pass_scanned_steps
from support.faults import FAULTS, HEALTHY, data, weight
from support.gpu import needs_stub
from torchblame import AnomalyError, Report

pytestmark = pytest.mark.filterwarnings("ignore")
each_scan = pytest.mark.parametrize("scan", ["every_op", "at_backward"])


def report_on_gpu(program, scan, *args):
    pass_scanned_steps()
    return failure_of(program, *args, raises=AnomalyError, scan=scan)


@each_scan
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault(name, scan):
    fault = FAULTS[name]
    report = report_on_gpu(fault.program, scan, "cuda")
    text = str(Report.from_dict(report))
    fault.verify(report, text)
    # Its gradient has been added to by the time that a GPU is asked, so only the line is known.
    assert fault.says in text or (name, scan) == ("hand_written_update", "at_backward"), text


@each_scan
@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name, scan):
    pass_scanned_steps()
    assert alarms_of(HEALTHY[name], "cuda", scan=scan) == []


@each_scan
@pytest.mark.parametrize("name", ["overflow_becomes_nan_later", "infinite_slope", "bad_data"])
def test_ranges_rows_and_help_are_those_of_the_cpu(name, scan):
    on_cpu = failure_of(FAULTS[name].program, "cpu", raises=AnomalyError)
    on_gpu = report_on_gpu(FAULTS[name].program, scan, "cuda")
    assert on_gpu["blame"]["label"] == on_cpu["blame"]["label"] and on_gpu["help"] == on_cpu["help"]
    assert [fact.replace("cuda:0", "cpu") for fact in on_gpu["facts"]] == on_cpu["facts"]


@each_scan
def test_an_op_that_is_composite_on_the_cpu_and_fused_on_a_gpu(scan):
    def program():
        normed = F.rms_norm(data("cuda", [0, 0, 0]), (3,), weight("cuda"), 0.0)  # <- blame
        torchblame.check_finite(normed * 2)

    assert mark_at(report_on_gpu(program, scan)["blame"]) == "blame"


@each_scan
def test_a_compiled_backward_is_not_blamed_for_the_gradient_that_it_was_given(scan):
    def as_compiled(x):
        def graph(_, inputs):
            with torchblame.set_detect_anomaly(True, check_nan=False):
                return [inputs.pop() * 2]

        return torchblame._C.run_compiled(graph, None, [x], set())[0]

    class Compiled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 2)
        backward = staticmethod(lambda _, gradient: as_compiled(gradient))

    def program():
        doubled = Compiled.apply(weight("cuda", 0.0, 1.0))
        roots = doubled.sqrt()  # <- blame
        roots.sum().backward()

    assert mark_at(report_on_gpu(program, scan)["blame"]) == "blame"


@each_scan
def test_the_rank_that_made_a_nan_does_not_blame_another(scan):
    def reduce(gradient):
        spoiled = (-gradient).log()  # <- blame
        shards.append(torch.empty(1, device="cuda"))
        dist.reduce_scatter_tensor(shards[0], spoiled)
        # Before torch 2.13 the fake group writes nothing, and a real one writes without an op.
        torchblame._C.run_unobserved(shards[0].fill_, torch.nan)

    def program():
        doubled = weight("cuda", 1.0, 2.0) * 2
        doubled.register_hook(reduce)
        doubled.sum().backward()

    shards = []
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    report = report_on_gpu(program, scan)
    assert not report["remote"] and mark_at(report["blame"]) == "blame"


def test_random_numbers_are_drawn_again_as_they_were_and_the_generator_is_left_alone():
    def program():
        w = torch.ones(64, device="cuda", requires_grad=True)
        kept = F.dropout(w, 0.5) + 0
        logs = kept.log()  # <- blame
        dropped.append(int((kept == 0).sum()))
        del kept
        states.append(torch.cuda.get_rng_state())
        (logs + 1).sum().backward()

    dropped, states = [], []
    report = report_on_gpu(program, "at_backward")
    assert mark_at(report["blame"]) == "blame"
    assert report["blame"]["label"].startswith(f"{dropped[0]} of 64 values became -inf")
    assert torch.equal(torch.cuda.get_rng_state(), states[0])


@needs_stub
def test_a_value_is_followed_to_a_second_device():
    def program():
        logs = (-weight("cuda:0")).log()  # <- blame
        logs.to("cuda:1").sum().backward()

    assert mark_at(report_on_gpu(program, "at_backward")["blame"]) == "blame"


@each_scan
def test_a_rank_that_gets_a_nan_through_ddp_blames_no_line_of_its_own(scan):
    def receive(_, bucket):
        values, done = bucket.buffer(), torch.futures.Future()
        dist.all_reduce(values)
        torchblame._C.run_unobserved(values.fill_, torch.nan)
        done.set_result(values)
        return done

    # DDP copies the bucket back in a callback of the engine, on a thread that has no stack.
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).cuda(), init_sync=False)
    model.register_comm_hook(None, receive)
    assert report_on_gpu(lambda: model(torch.ones(3, 2).cuda()).sum().backward(), scan)["remote"]
