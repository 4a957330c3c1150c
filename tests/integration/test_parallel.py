"""Models that are split between two ranks, watched with the scheme of a GPU."""

import json

import pytest

from support import IS_TORCH_2_11, mark_at, python, run_watched, text_of, write_script

PROGRAM = """
import json, logging, os, sys
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
import torchblame

FAULTS = ("forward", "hidden", "backward", "softmax", "one_row")
fault = None


class Block(nn.Module):
    def __init__(self, may_fail):
        super().__init__()
        self.up, self.down, self.may_fail = nn.Linear(8, 16), nn.Linear(16, 8), may_fail
        self.rows = nn.Embedding(4, 8)

    def forward(self, x):
        bad = {name: float(self.may_fail and name == fault) for name in FAULTS}
        h = self.up(x).tanh()
        h = h + (h + 2 - 9 * bad["forward"]).log()  # <- forward
        grown = (h.abs() + 200 * bad["hidden"]).exp()  # <- hidden
        h = h + 1 / (grown + 1)
        h = h + ((h.square() + 1) * (1 - bad["backward"])).sqrt()  # <- backward
        scores = h.masked_fill(torch.full(h.shape, bad["softmax"] > 0), float("-inf"))
        h = h + scores.softmax(-1)  # <- softmax
        row = self.rows(torch.tensor([3])).square() + 1
        row = (row * (1 - bad["one_row"])).sqrt()  # <- one_row
        return x + self.down(h) + row


def step_of(way, mesh):
    torch.manual_seed(0)
    model = nn.Sequential(Block(False), Block(True), Block(False))
    if way == "pipeline":
        stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
        x = torch.ones(4, 8)
        return model, lambda: schedule.step(x) if stage.is_first else schedule.step(target=x)
    for block in model:
        if way == "fsdp2":
            fully_shard(block, mesh=mesh)
        else:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    if way == "fsdp2":
        fully_shard(model, mesh=mesh)
    return model, lambda: model(torch.ones(4, 8)).square().mean().backward()


def first_report(way, mesh, name):
    global fault
    (model, step), reports = step_of(way, mesh), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, foreach=False)
    with torchblame.detect_anomaly(scan="at_backward", on_anomaly=reports.append, on_finding="off"):
        for number in range(6):
            fault = name if (number, dist.get_rank()) == (5, 0) else None
            step()
            optimizer.step()
            optimizer.zero_grad()
    return reports[0].to_dict() if reports else None


def work(rank, way):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    reports = {str(name): first_report(way, mesh, name) for name in (None, *FAULTS)}
    with open(f"{rank}.json", "w") as file:
        json.dump(reports, file)
    dist.barrier()
    os._exit(0)


torch.multiprocessing.start_processes(work, (sys.argv[1],), 2, start_method="fork")
"""


@pytest.mark.parametrize("way", ["fsdp2", "tensor", "pipeline"])
def test_the_rank_that_made_a_value_names_its_line_for_certain(tmp_path, way):
    script = write_script(tmp_path, PROGRAM)
    done = python(script, way, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    maker, other = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert maker.pop("None") is None and other.pop("None") is None
    for fault, report in maker.items():
        assert report and mark_at(report["blame"]) == fault, (fault, report and text_of(report))
        assert report["evidence"]["birth"]["way"] == "computed", text_of(report)
    for report in filter(None, other.values()):
        assert report["remote"], text_of(report)


ALONE = """
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS
import torchblame

dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
weight, pending = torch.ones(8, requires_grad=True), []

def garbage():
    shard = torch.empty(8)
    shard.numpy()[:] = float("nan")
    return shard

def reduction_in_a_hook():
    def start(leaf):
        pending.append(shard := garbage())
        pending.append(dist.reduce_scatter_tensor(shard, leaf.grad, async_op=True))

    weight.register_post_accumulate_grad_hook(start)
    (weight * 2).sum().backward()
    pending[1].wait()

def gradient_that_is_yet_to_arrive():
    def replace(leaf):
        leaf.grad = AsyncCollectiveTensor(garbage())

    weight.register_post_accumulate_grad_hook(replace)
    (weight * 2).sum().backward()

def trial_run_of_a_pipeline():
    torch.use_deterministic_algorithms(True)
    stages = [PipelineStage(nn.Linear(4, 4), i, 2, torch.device("cpu")) for i in range(2)]
    schedule = ScheduleLoopedBFS(stages, 2, loss_fn=nn.functional.mse_loss)
    schedule.step(torch.ones(4, 4), target=torch.zeros(4, 4))

with torchblame.detect_anomaly():
    {}()
"""


@pytest.mark.parametrize(
    "program", ["reduction_in_a_hook", "gradient_that_is_yet_to_arrive", "trial_run_of_a_pipeline"]
)
def test_memory_that_nothing_has_written_yet_is_no_harm(tmp_path, program):
    if IS_TORCH_2_11 and program == "trial_run_of_a_pipeline":
        pytest.skip("torch 2.11 cannot run two stages on one gloo rank")
    done = python(write_script(tmp_path, ALONE.format(program)), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr


SENDING = """
import os
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

def work(rank):
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
    table = fully_shard(nn.Embedding(4, 2), mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(table.parameters())
    roots = (table(torch.tensor([3])).square() * rank).sqrt()  # <- blame
    roots.sum().backward()
    {}
    optimizer.step()
    dist.barrier()

torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize("clipping", ["", "nn.utils.clip_grad_norm_(table.parameters(), 1.0)"])
def test_under_the_command_line_a_nan_in_another_ranks_shard_has_its_line(tmp_path, clipping):
    script = write_script(tmp_path, SENDING.format(clipping))
    done, report = run_watched(script, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 1 and "# <- blame" in done.stderr, done.stderr
    assert not clipping or mark_at(report["blame"]) == "blame"
