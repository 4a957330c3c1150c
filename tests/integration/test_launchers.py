"""Real launchers that catch an exception, print it and exit."""

import pytest

from support import python, write_script
from support.runs import TRAINING, WAYS, run_job

HYDRA = """
import argparse
import hydra

# Hydra 1.3 has a lazy help text, which argparse refuses from CPython 3.14 on.
argparse.ArgumentParser._check_help = lambda *_: None

@hydra.main(version_base=None, config_path=None)
def main(config):
    {body}

main()
"""
WRONG_DTYPE = "torch.nn.Linear(4, 1)(torch.ones(8, 4, dtype=torch.float64))  # <- blame"
BROADCAST = "(torch.nn.Linear(2, 1)(torch.ones(4, 2)) - torch.ones(4)).abs().mean().backward()"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("body", "event"), [(WRONG_DTYPE, "exception"), ("train()", "alarm")])
def test_a_hydra_job_that_raises_gets_its_report_once(body, event, way, tmp_path):
    job = run_job(tmp_path, TRAINING, HYDRA.format(body=body), way=way)
    assert (job.status, job.blamed, job.events) == (1, "blame", [(event, "blame")])
    assert job.stderr.count(job.report["message"]) == 1 and "Error executing job" in job.stderr


def test_a_hydra_job_shows_its_findings_and_keeps_them_in_its_own_log(tmp_path):
    job = run_job(tmp_path, TRAINING, HYDRA.format(body=BROADCAST))
    (own_log,) = tmp_path.glob("outputs/*/*/train.log")
    assert (
        job.stderr.count("other [broadcast]") == own_log.read_text().count("other [broadcast]") == 1
    )


RANKS = """
import torch, torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

def main():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        is_bad = (dist.get_rank(), step) == (1, 3)
        loss = {loss}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

{start}
"""
LINE = 10


@pytest.mark.parametrize(
    ("loss", "start", "launcher", "variables"),
    [
        ("(model(torch.ones(2)).abs() - 9 * is_bad).sqrt()", "main()", ["-m", "torchblame"], {}),
        ("model(torch.ones(2 + is_bad))", "record(main)()", [], {"TORCHBLAME": "1"}),
    ],
    ids=["nan", "exception"],
)
def test_torchruns_summary_names_our_line_as_the_root_cause(
    loss, start, launcher, variables, tmp_path
):
    script = write_script(tmp_path, RANKS.format(loss=loss, start=start))
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "torch.distributed.run", *rendezvous, "--nproc-per-node=2", *launcher, script]
    done = python(*command, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo", **variables})
    root_cause = done.stderr.partition("Root Cause")[2]
    assert "(local_rank: 1)" in root_cause and f"{script}:{LINE} in main" in root_cause, done.stderr
