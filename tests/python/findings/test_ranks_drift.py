import pytest

from support import mark_at, text_of
from support.hangs import start

PROGRAM = """
def lossy(rank, bucket, calls=[]):
    calls.append(None)
    share = 0 if (rank, len(calls)) == (1, 20) else 0.5
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda done: done.value()[0] * share)

def run(rank, way):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    if way == "cast":
        model.double().float()  # <- cast
    if way == "inner":
        model.module.double().float()  # <- inner
    if way == "link":
        model.register_comm_hook(rank, lossy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
    torch.manual_seed(rank)
    for number in range(70):
        with model.no_sync() if way == "local" else contextlib.nullcontext():
            loss = (model(torch.randn(8, 4)) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
        if way != "clip" or rank == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # <- clip
        optimizer.step()  # <- link
        if way != "schedule" or rank == 0:
            schedule.step()  # <- schedule
        dist.all_reduce(loss.detach())

import torch._dynamo
train = lambda rank: run(rank, os.environ["WAY"])
fork_ranks()
"""

TWO_WRAPPERS = """
def run(rank, way):
    torch.manual_seed(0)
    wrap = nn.parallel.DistributedDataParallel
    maker, critic = wrap(nn.Linear(4, 4)), wrap(nn.Linear(4, 1))
    groups = [[maker], [critic]] if "apart" in way else [[maker, critic]]
    optimizers = [torch.optim.SGD(nn.ModuleList(each).parameters(), lr=0.05) for each in groups]
    torch.manual_seed(rank)
    for number in range(40):
        loss = (critic(maker(torch.randn(8, 4))) - 1).square().mean()
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        if "healthy" in way or rank == 0:
            nn.utils.clip_grad_norm_(critic.parameters(), 0.1)  # <- clip
        for optimizer in optimizers:
            optimizer.step()
        dist.all_reduce(loss.detach())

import torch._dynamo
train = lambda rank: run(rank, os.environ["WAY"])
fork_ranks()
"""


def findings_in(folder, way, program=PROGRAM):
    with start(folder, program, env={"WAY": way}) as running:
        job = running.until_end()
    assert job.status == 0, job.stderr
    return job.log


@pytest.mark.parametrize(
    ("way", "words"),
    [
        ("cast", "cast and move the model before you wrap it"),
        ("inner", "cast and move the model before you wrap it"),
        ("clip", "no line did on rank 1"),
        ("schedule", "and rank 1 had 0.05"),
        ("link", "equal after 16 optimizer steps, and differed after 32"),
    ],
)
def test_drift_is_found_with_its_line(tmp_path, way, words):
    found = findings_in(tmp_path, way)
    assert {(each["code"], mark_at(each["blame"])) for each in found} == {("ranks-drift", way)}
    assert words in text_of(found[0])
    assert "ranks 0 and 1 differ in 0.weight, 0.bias and 2 more weights" in found[0]["message"]


@pytest.mark.parametrize("way", ["healthy", "local"])
def test_ranks_that_are_meant_to_be_as_they_are(tmp_path, way):
    assert findings_in(tmp_path, way) == []


@pytest.mark.parametrize("way", ["apart", "together", "apart and healthy"])
def test_a_second_wrapper_is_compared_too(tmp_path, way):
    found = findings_in(tmp_path, way, TWO_WRAPPERS)
    expected = set() if "healthy" in way else {("ranks-drift", "clip")}
    assert {(each["code"], mark_at(each["blame"])) for each in found} == expected
