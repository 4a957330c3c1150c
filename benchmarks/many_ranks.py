"""The time in which the accounts of many ranks are judged. They are copies of two real ones."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from torchblame._hangs.account import Account
from torchblame._hangs.job import Job
from torchblame._hangs.verdict import judge
from torchblame._launch.hangs import text_of_account
from torchblame._launch.records import About, records_of
from torchblame._launch.sources import worded
from torchblame._reports.report import render

PROGRAM = """\
import torch, torch.distributed as dist

def train(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(8)))
    for step in range(200):
        x = torch.randn(2, 4)
        if (x.isnan() | (rank == 1 and step == 50)).any():
            continue
        model(x).sum().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
    dist.barrier()

torch.multiprocessing.start_processes(train, (), 2, start_method="fork")
"""


def real_accounts(folder: Path) -> list[dict[str, Any]]:
    """Runs a job of two ranks until it has stalled."""
    (folder / "train.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "torchblame", "--report", "report.json", "train.py"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.Popen(
        command, cwd=folder, env=env, stderr=subprocess.DEVNULL, start_new_session=True
    )
    try:
        while job.poll() is None and not (folder / "report.json").exists():
            time.sleep(0.1)
        records = [each for each in records_of() if each.about.started_in == str(folder.resolve())]
        ranks = sorted((each for each in records if each.job), key=lambda each: each.rank)
        return [json.loads(text_of_account(each)) for each in ranks]
    finally:
        os.killpg(job.pid, signal.SIGKILL)
        job.wait()
        for each in records_of():
            if each.about.started_in == str(folder.resolve()):
                each.remove()


def copies_of(accounts: list[dict[str, Any]], ranks: int) -> list[bytes]:
    """Each 97th rank is the one that has skipped a step."""
    texts = []
    for rank in range(ranks):
        account = accounts[rank % 97 == 17]
        name, _, _, _, timeout = account["groups"][0]
        group = [name, {"range": [0, ranks, 1]}, ranks, rank, timeout]
        texts.append(
            json.dumps(account | {"rank": rank, "ranks": ranks, "groups": [group]}).encode()
        )
    return texts


def report_of(texts: list[bytes]) -> str:
    job = Job(filter(None, map(Account.read, texts)), os.path.isfile)
    diagnosis = judge(job, job.accounts[0], "not_yet")
    assert diagnosis is not None
    return render(worded(diagnosis, About.of_process("", "/", time.time(), "")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1000)
    ranks = parser.parse_args().ranks
    with tempfile.TemporaryDirectory() as folder:
        texts = copies_of(real_accounts(Path(folder)), ranks)
        began = time.perf_counter()
        text = report_of(texts)
        seconds = time.perf_counter() - began
    print(f"{text}\n\n{ranks} accounts of {len(texts[0])} bytes were judged in {seconds:.2f} s")


if __name__ == "__main__":
    main()
