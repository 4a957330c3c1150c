import pytest
import torch
from torch import nn

from support.findings import Programs, adam, assert_found, assert_quiet, batch, fit, mlp, train

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike


@fault("stale-optimizer", "the same weights as another", "the other optimizer was built here")
def a_pasted_optimizer():
    generator, critic = mlp(6), mlp(1)
    for_critic = torch.optim.Adam(critic.parameters())
    for_generator = torch.optim.Adam(critic.parameters())  # <- blame
    for _ in range(20):
        fake = generator(batch()[0])
        train(for_critic, lambda fake=fake: critic(fake.detach()).mean(), steps=1)
        train(for_generator, lambda fake=fake: -critic(fake).mean(), steps=1)


@look_alike
def two_tasks_on_one_head_over_a_fixed_backbone():
    backbone, head = mlp(6), mlp()
    first, second = adam(head), adam(head)
    for _ in range(20):
        train(first, lambda: fit(nn.Sequential(backbone, head)), steps=1)
        train(second, lambda: fit(nn.Sequential(backbone, head)), steps=1)


def weighted(shape):
    model = nn.Conv2d(2, 2, 1)

    def loss_of():
        images, weights = torch.randn(5, 2, 3, 3), torch.rand(5).view(shape)
        errors = (model(images) - images).square().mean((1, 2, 3))
        return (weights * errors).mean()  # <- blame

    train(adam(model), loss_of, steps=4)


@fault("broadcast", "[5, 1, 1, 1] and [5] broadcast to [5, 1, 1, 5]", "flatten()")
def weights_that_have_the_rank_of_images():
    weighted((-1, 1, 1, 1))


@look_alike
def weights_of_the_right_shape():
    weighted(-1)


@pytest.mark.parametrize("program", programs.faulty)
def test_a_fault_is_found(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_not(program):
    assert_quiet(program)
