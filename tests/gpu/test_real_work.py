"""The stacks that GPUs really run. Each trains in peace, and then meets one bad batch."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchblame
from support import mark_at
from support.gpu import needs_card

pytestmark = [needs_card, pytest.mark.filterwarnings("ignore")]

DEVICE = "cuda"
WIDTH = 64
HEALTHY_STEPS = 6


def adam(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    return optimizer, optimizer.step


def run(build, make_optimizer, last_sign):
    torch.manual_seed(0)
    model = build()
    optimizer, step = make_optimizer(model)
    for sign in [1] * HEALTHY_STEPS + [last_sign]:
        # The efficient kernel pads its sums for a length that is no multiple of 32.
        batch = (torch.rand(4, 20, WIDTH, device=DEVICE) + 1) * sign
        features = batch.log()  # <- blame
        loss = model(features).float().square().mean()
        loss.backward()
        step()
        optimizer.zero_grad()
    return loss.item()


def verify(build, make_optimizer=adam):
    unwatched, reports = run(build, make_optimizer, 1), []
    with torchblame.detect_anomaly(on_anomaly=reports.append, on_finding=reports.append):
        assert run(build, make_optimizer, 1) == pytest.approx(unwatched, rel=1e-3)
        torchblame.flush()
        assert reports == []
        run(build, make_optimizer, -1)
    report = reports[0].to_dict()
    assert mark_at(report["blame"]) == "blame" and report["message"].startswith("the loss is NaN")
    assert report["evidence"]["harm"]["weights"]["damaged"] == 0


class Attention(nn.Module):
    def __init__(self, backend=SDPBackend.MATH, dtype=torch.float32, dropout=0.0):
        super().__init__()
        self.backend, self.dtype, self.dropout = backend, dtype, dropout
        self.project, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.project(x).to(self.dtype)[:, None].chunk(3, -1)
        with sdpa_kernel(self.backend):
            attended = F.scaled_dot_product_attention(
                *parts, dropout_p=self.dropout, is_causal=True
            )
        return x + self.merge(attended[:, 0].float())


def mlp():
    layers = nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(*layers).to(DEVICE)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    verify(lambda: torch.compile(Attention().to(DEVICE), mode=mode))


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (SDPBackend.FLASH_ATTENTION, torch.bfloat16),
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
        (SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
    ],
    ids=["flash", "efficient", "cudnn"],
)
def test_attention(backend, dtype, dropout):
    verify(lambda: Attention(backend, dtype, dropout).to(DEVICE))


def test_cudnn():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.front = nn.Sequential(nn.Conv1d(20, 20, 3, padding=1), nn.GroupNorm(4, 20))
            self.layers = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, dropout=0.1)

        def forward(self, x):
            return self.layers(self.front(x))[0]

    verify(lambda: Recurrent().to(DEVICE))


def test_a_triton_kernel_that_fills_a_table_of_indices():
    from support.triton_kernels import reversed_indices

    class Reversing(nn.Linear):
        def forward(self, x):
            return super().forward(x).index_select(2, reversed_indices(WIDTH))

    verify(lambda: Reversing(WIDTH, WIDTH).to(DEVICE))


def test_a_compiled_optimizer():
    def compiled(model):
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(1e-4))
        return optimizer, torch.compile(optimizer.step)

    verify(mlp, compiled)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_nccl_on_one_rank(wrapper, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
    if wrapper == "ddp":
        verify(lambda: nn.parallel.DistributedDataParallel(mlp()))
    else:
        verify(lambda: fully_shard(mlp(), mesh=dist.init_device_mesh(DEVICE, (1,))))
