"""Healthy programs whose gradients end at leaves that are made in each step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.findings import STEPS, adam, assert_quiet, batch, fit, mlp, train


def test_gradient_caching_with_a_batch_that_is_read_ahead():
    def load():
        return torch.tensor(torch.randint(50, (8, 5)).tolist())

    def program():
        encoder = nn.EmbeddingBag(50, 8)
        optimizer, upcoming = adam(encoder), load()
        for _ in range(STEPS):
            ids, upcoming = upcoming, load()
            with torch.no_grad():
                cached = encoder(ids)
            cached = cached.detach().requires_grad_()
            loss = F.cross_entropy(cached[:4] @ cached[4:].T, torch.arange(4))
            loss.item()
            loss.backward()
            encoder(ids).backward(cached.grad)
            optimizer.step(), optimizer.zero_grad()

    assert_quiet(program)


@pytest.mark.parametrize("start", [0.0, 1e-8])
def test_a_sum_that_begins_with_a_leaf_on_the_device_of_a_result(start):
    def loss():
        code = model(batch()[0])
        nearest = F.one_hot(code.argmax(1), 3).float()
        total = torch.tensor(start, device=nearest.device, requires_grad=True)
        return fit(model) + (total + F.mse_loss(code, nearest))

    model = mlp()
    assert_quiet(lambda: train(adam(model), loss))


def test_a_sum_whose_first_zero_has_the_name_of_a_number_that_is_logged():
    def loss():
        total = 0.0
        summed = torch.tensor(total, requires_grad=True) + fit(model)
        total = summed.item()
        return summed + torch.tensor(0 * total, requires_grad=True)

    model = mlp()
    assert_quiet(lambda: train(adam(model), loss))


def test_a_long_way_from_all_pairs_to_the_loss():
    def loss():
        x, _ = batch()
        target = x[:, :1] + x[:, 0]
        for _ in range(60):  # Each sum doubles the number of paths.
            target = (target + target) / 2
        return (model(x).mean() * target).mean()

    model = mlp(1)
    assert_quiet(lambda: train(adam(model), loss, 2))
