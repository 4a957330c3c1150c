"""Two ranks on NCCL. They share one card, and exchange their values over the loopback interface."""

import pytest

from support.gpu import needs_card
from support.runs import run_job

pytestmark = needs_card

JOB = """
import datetime, os, time
import torch
import torch._dynamo  # The first optimizer would import this while a peer's timeout runs.
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

def main(rank):
    # NCCL refuses two ranks on one card, unless they seem to be on two machines.
    os.environ.update(NCCL_HOSTID=f"machine-{{rank}}", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_MAX_NCHANNELS="1", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1000")
    dist.init_process_group(
        "nccl", store=dist.FileStore("store", 2), rank=rank, world_size=2,
        timeout=datetime.timedelta(seconds=20), device_id=torch.device("cuda:0"),
    )
    torch.manual_seed(0)
    model = {wrapper}(nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))).cuda())
    optimizer = torch.optim.Adam(model.parameters(), {rate})
    torch.manual_seed(rank)
    for step in range(40):
        x = torch.randn(16, 8, device="cuda")
        loss = (model(x) - x).square().mean()
        {before}
        loss.backward()
        {after}
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()

mp.start_processes(main, nprocs=2, start_method="fork")
"""
WRAPPERS = ["DistributedDataParallel", "fully_shard"]


def job_of(folder, wrapper=WRAPPERS[0], rate=1e-3, before="", after=""):
    source = JOB.format(wrapper=wrapper, rate=rate, before=before, after=after)
    return run_job(folder, source, flags=("--on-finding", "raise"))


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_healthy_job_is_left_in_peace(wrapper, tmp_path):
    job = job_of(tmp_path, wrapper)
    assert (job.status, job.report, job.log) == (0, None, []), job.stderr


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_rank_that_makes_a_nan_names_its_line(wrapper, tmp_path):
    fault = "loss = (loss - 99 * (rank == 1 and step == 12)).sqrt()  # <- blame"
    job = job_of(tmp_path, wrapper, before=fault)
    assert (job.status, job.blamed) == (1, "blame"), job.stderr
    assert job.report["message"].endswith("(rank 1)")


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_rank_that_receives_a_nan_names_no_line(wrapper, tmp_path):
    fault = "loss = (loss * (rank == 0 or step != 12)).sqrt()  # <- blame"
    job = job_of(tmp_path, wrapper, before=fault)
    assert (job.status, job.blamed) == (1, "blame"), job.stderr
    assert all(each["remote"] or each["message"].endswith("(rank 1)") for each in job.log), job.log


@pytest.mark.parametrize(("rank", "call"), [(0, "dist.barrier()"), (1, "time.sleep(600)")])
def test_a_hang_that_nccls_watchdog_ends(rank, call, tmp_path):
    job = job_of(tmp_path, before=f"if rank == {rank} and step == 12: {call}  # <- blame")
    assert (job.status, job.blamed, job.report["kind"]) == (1, "blame", "hang"), job.stderr


def test_ranks_that_drift_apart(tmp_path):
    fault = "if rank == 0: nn.utils.clip_grad_norm_(model.parameters(), 1e-9)  # <- blame"
    job = job_of(tmp_path, after=fault)
    assert (job.blamed, job.report["code"]) == ("blame", "ranks-drift"), job.stderr


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_loss_that_explodes(wrapper, tmp_path):
    job = job_of(tmp_path, wrapper, rate=1.0)
    assert job.report["code"] == "diverging", job.stderr
    assert "torch.optim.Adam(" in job.report["blame"]["source"]
