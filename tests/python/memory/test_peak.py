"""Watching adds little to a process's peak of resident memory, however many ops a step has."""

import functools

import pytest

from support import python, write_script

HEAD = """
import torch
from torch import nn

def mlp(depth):
    hidden = (each for _ in range(depth) for each in (nn.Linear(32, 32), nn.GELU()))
    return nn.Sequential(*hidden, nn.Linear(32, 1))

def train(model, load, steps=3, parts=1):
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(steps):
        for _ in range(parts):
            model(load()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

def rows():
    return torch.ones(8192, 32)
"""
PROGRAMS = {
    "accumulation": "train(mlp(2), rows, parts=64)",
    "a deep model": "train(mlp(40), rows, steps=2, parts=4)",
    "views after a few ops": """
train(mlp(2), rows)
table = torch.ones(4, 4) * 2
for _ in range(500_000):
    table[0]
""",
    "many threads": """
import threading
model, everyone = mlp(2), threading.Barrier(64)
def infer():
    with torch.no_grad():
        for _ in range(400):
            model(torch.ones(1, 32))
    everyone.wait()
threads = [threading.Thread(target=infer) for _ in range(64)]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
""",
    "validation": """
model = mlp(2)
for _ in range(3):
    train(model, rows)
    with torch.no_grad():
        scores = [model(rows()).mean().item() for _ in range(100)]
""",
    "validation with a graph": """
model = mlp(2)
train(model, rows)
scores = [model(rows()).mean().item() for _ in range(300)]
""",
    "inference on a loader's images": """
model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.Dropout(), nn.GELU())
train(model, lambda: torch.ones(1, 4, 8, 8))
loader = torch.utils.data.DataLoader(torch.ones(4, 256, 256).expand(300, -1, -1, -1))
first = next(iter(loader))
with torch.inference_mode():
    scores = [model(images).amax((1, 2)).sum().item() for images in loader]
""",
    "validation on random batches": """
model = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 1))
train(model, lambda: torch.randn(2048, 8))
with torch.no_grad():
    scores = [model(torch.randn(2048, 8)).mean().item() for _ in range(300)]
""",
    "inference with masks": """
train(mlp(1), rows)
for _ in range(300):
    (torch.ones(512, 512) + torch.ones(512, 512).tril().log()).softmax(1)
""",
    "batches that outlive many ops": """
def load():
    batch, count = torch.ones(32768, 32), torch.zeros(())
    for _ in range(600):
        count = count + 1
    return batch[:8]

train(mlp(1), load, steps=60)
""",
    "many tiny ops": """
model = mlp(1)
train(model, lambda: torch.ones(32))
with torch.no_grad():
    for _ in range(30_000):
        model(torch.rand(32))
""",
}
TAIL = "\nprint(next(row for row in open('/proc/self/status') if 'VmHWM' in row).split()[1])"


@pytest.fixture(scope="module")
def peak_of(tmp_path_factory):
    @functools.cache
    def megabytes(name, *launcher):
        folder = tmp_path_factory.mktemp("peak")
        done = python(*launcher, write_script(folder, HEAD + PROGRAMS[name] + TAIL), cwd=folder)
        assert (done.returncode, done.stderr) == (0, "")
        return int(done.stdout) * 1024 / 1e6

    return megabytes


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_peak_is_within_five_percent_and_30_megabytes(name, peak_of):
    scans = ("every_op", "at_backward")
    peaks = {scan: peak_of(name, "-m", "torchblame", "--scan", scan) for scan in scans}
    assert max(peaks.values()) <= 1.05 * peak_of(name) + 30, (peaks, peak_of(name))


GROWTH_OF_THE_HEAP = """
import ctypes

class Sizes(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_size_t * 10)]

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Sizes
model, in_use = mlp(2), [0] * 150
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
for part in range(len(in_use)):
    loss = model(torch.ones(4, 32)).square().mean()
    loss.item()
    loss.backward()
    in_use[part] = mallinfo().bytes[7]
print(max(in_use[10:]) - in_use[10])
"""


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
def test_the_records_of_a_long_accumulation_stay_out_of_the_heap_of_tensors(scan, tmp_path):
    script = write_script(tmp_path, HEAD + GROWTH_OF_THE_HEAP)
    # A freed block that waits in a thread's cache would count as in use.
    no_cache = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    done = python("-m", "torchblame", "--scan", scan, script, cwd=tmp_path, env=no_cache)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) < 32768
