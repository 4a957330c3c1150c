"""Counts and claims of a report, against what the program really holds."""

import ctypes
import gc
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from support import IS_TORCH_2_11, failure_of, marks_of, text_of

pytestmark = pytest.mark.filterwarnings("ignore")


def said(program, *args, **options):
    return text_of(failure_of(program, *args, **options))


def loaded_with(value):
    model = nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 1))
    model[0].weight.detach().numpy()[0, 0] = value
    return model


def test_a_weight_whose_inf_has_done_the_harm_is_damaged():
    model = loaded_with(math.inf)
    text = said(lambda: (model(torch.ones(2)) * 0).backward())
    assert "damaged: 1 of 4 tensors, namely parameter 0.weight" in text


def test_an_inf_in_a_weight_is_mentioned_even_if_it_has_done_no_harm():
    model = loaded_with(-math.inf)
    text = said(lambda: (model[0](torch.ones(2)).exp().sum() * 0).log().backward())
    assert "intact" not in text and "damaged" not in text and "holds an Inf" in text


def test_a_cached_activation_is_no_damaged_weight():
    def train():
        encoder, head = nn.Linear(2, 2), nn.Linear(2, 1)
        cached = (encoder(torch.ones(2)) * 0).log().mul(0).detach().requires_grad_()
        head(cached).backward()

    assert "The weights" not in said(train)


def update_by_hand(bad_step):
    model = nn.Linear(2, 1)
    for step in range(8):
        x = torch.ones(2) * (step != bad_step)
        model.zero_grad()
        model(x / x.norm()).backward()
        for weight in model.parameters():
            weight.data -= 0.1 * weight.grad


def test_steps_that_were_not_seen_are_not_counted_as_none():
    text = said(update_by_hand, 5)
    assert "Born after backward call 5." in text and "optimizer step" not in text


def test_the_damaged_weights_are_counted_without_the_optimizers_state():
    class Momentum(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["sum"] = weight.grad.clone()
                weight -= weight.grad

    def train():
        model = nn.Linear(2, 1)
        model(torch.zeros(2) / 0).mul(math.nan).backward()
        Momentum(model.parameters(), {}).step()

    assert "damaged, in 2 tensors" in said(train, max_skips="auto")


def test_a_gradient_that_two_checkpoints_share_is_counted_once():
    def train():
        first, shared = nn.Linear(2, 2), nn.Linear(2, 2)
        optimizer = torch.optim.SGD([*first.parameters(), *shared.parameters()])
        x = first(torch.ones(2))
        for _ in range(2):
            x = checkpoint(shared, x, use_reentrant=True)
        (x * 0).sqrt().sum().backward()
        optimizer.step()

    for max_skips in (0, "auto"):
        assert "4 of 4 gradients" in said(train, max_skips=max_skips)


@pytest.mark.parametrize("bad_step", [0, 2])
@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp_gets_the_count_of_its_parameters_or_none(ranks, bad_step):
    if IS_TORCH_2_11 and ranks > 1:
        pytest.skip("the fake group of torch 2.11 leaves the results of collectives unwritten")

    def train():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
        mesh = dist.init_device_mesh("cpu", (ranks,))
        for module in (model[0], model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            x = torch.ones(2, 4) * (step != bad_step)
            model(x / x.norm()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    gc.collect()  # The sharded model of an earlier test would be counted too.
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        gradients = failure_of(train, max_skips="auto")["evidence"]["harm"]["gradients"]
    finally:
        dist.destroy_process_group()
    assert (gradients["spoiled"], gradients["total"]) in ((6, 6), (0, 0))


def losses_of(*scales):
    weight = nn.Linear(1, 1, bias=False).weight
    weight.data.fill_(1)
    for scale in scales:
        (weight * scale * scale).sum().backward()
        weight.grad = None


def test_one_huge_loss_before_a_nan_is_a_rise():
    text = said(losses_of, 1, 1, 1e14, 1e30)
    assert "rose from 1 to 1e+28" in text and "sudden" not in text


def test_a_run_that_is_updated_by_hand_is_seen_to_diverge():
    def train():
        weight = nn.Parameter(torch.ones(1))
        for size in (1, 2, 3):
            weight.data.fill_(size)
            weight.pow(90).sum().backward()

    text = said(train)
    assert "The run is diverging" in text and "scale the operands down" not in text


def test_only_a_steady_loss_ends_all_at_once():
    assert "sudden" not in said(losses_of, 1, 1, 4, 1e30)
    assert "sudden" in said(losses_of, 1, 1, 1, 1e30)


def train_at(rate, then):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 50))
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    for _ in range(20):
        loss = F.cross_entropy(model(torch.randint(50, (32,))), torch.randint(50, (32,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    then(loss.item())


def test_a_diverging_run_that_ends_in_an_exception_is_told_of_its_rate():
    report = failure_of(train_at, 20, math.exp)
    assert report["losses"] and "lower the learning rate from 20" in report["help"][0]


def test_an_unrelated_error_gets_no_curve_of_a_healthy_loss():
    report = failure_of(train_at, 1e-3, lambda loss: loss / 0)
    assert len(report["losses"]) >= 20 and "█" not in text_of(report) and report["help"] == []


def test_a_collators_padding_is_not_blamed_on_a_sample():
    def pad(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=9)

    def look_up(rows, **options):
        for ids in DataLoader(rows, batch_size=2, **options):
            nn.Embedding(9, 2)(ids)

    padded = said(lambda: look_up([torch.tensor([1, 2]), torch.tensor([1])], collate_fn=pad))
    assert "If rows are samples, that is dataset index 1" in padded
    stacked = said(look_up, [torch.tensor([1, 2]), torch.tensor([1, 9])])
    assert "From the data at dataset index 1" in stacked


def test_the_bad_row_of_a_vector_has_its_sample():
    def train():
        sizes = [torch.tensor(float(row != 27)) for row in range(32)]
        weight = nn.Parameter(torch.ones(()))
        for size in DataLoader(sizes, batch_size=16):
            (weight / size).sum().backward()

    samples = failure_of(train)["samples"]
    assert samples[0] == "27" and sorted(map(int, samples)) == list(range(16, 32))


def write_through_numpy(ids):
    ids.numpy()[1] = 99


def write_as_another_process_would(ids):
    ctypes.c_int64.from_address(ids.share_memory_().data_ptr()).value = 99


@pytest.mark.parametrize("copy", [lambda ids: ids, torch.clone])
@pytest.mark.parametrize("write", [write_through_numpy, write_as_another_process_would])
def test_values_in_shared_memory_have_no_certain_origin(write, copy):
    def look_up():
        ids = torch.zeros(3, dtype=torch.long)  # <- made
        write(ids)
        nn.Embedding(10, 4)(copy(ids))  # <- table

    report = failure_of(look_up)
    assert marks_of(report, "operand_origin") == ["made", "table"]
    assert "may have changed them" in text_of(report) and "come from" not in text_of(report)


def test_the_values_of_an_array_come_from_its_conversion():
    import numpy as np

    text = said(lambda: nn.Embedding(10, 4)(torch.from_numpy(np.array([99]))))
    assert "come from from_numpy here" in text


def test_the_damaged_shards_of_another_model_are_not_counted():
    def train():
        other(torch.ones(2))
        model = nn.Linear(2, 1)
        (model(torch.ones(2)).sum() * math.nan).backward()

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        other = nn.Linear(2, 2)
        nn.init.constant_(other.weight, math.nan)
        mesh = dist.init_device_mesh("cpu", (1,))
        fully_shard(other, mesh=mesh, reshard_after_forward=True)
        weights = failure_of(train)["evidence"]["harm"]["weights"]
    finally:
        dist.destroy_process_group()
        other = None
        gc.collect()
    assert (weights["damaged"], weights["total"]) == (0, 2)
