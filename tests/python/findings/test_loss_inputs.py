"""Losses that get inputs of the wrong shape, or probabilities for scores."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.findings import Programs, adam, assert_found, assert_quiet, batch, mlp, train

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike

pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def regress(loss_of, outputs=1, steps=3):
    model = mlp(outputs)

    def loss():
        x = batch()[0]
        return loss_of(model(x), x[:, 0] * 2)

    train(adam(model), loss, steps)


def as_column(values):
    return values.unsqueeze(1)


@fault("broadcast", "[12, 1] and [12] broadcast to [12, 12]")
def in_torchs_loss():
    regress(lambda predicted, y: F.mse_loss(predicted, y))  # <- blame


@fault("broadcast")
def in_a_loss_that_is_made_of_other_ops():
    regress(lambda predicted, y: nn.L1Loss()(predicted.squeeze(1), y[:, None]))  # <- blame


@fault("broadcast")
def in_the_only_step():
    regress(lambda predicted, y: (predicted - y).abs().sum(), steps=1)  # <- blame


@fault("broadcast", "[12] and [12, 1]")
def target_made_a_column_on_the_spot():
    regress(lambda predicted, y: ((predicted.view(-1) - y.unsqueeze(1)) ** 2).mean())  # <- blame


@fault("broadcast")
def policy_gradient():
    def loss(scores, rewards):
        chosen = scores.log_softmax(1).gather(1, torch.zeros(12, 1, dtype=torch.long))
        return -(chosen * rewards).mean()  # <- blame

    regress(loss, 3)


@fault("broadcast")
def weights_of_samples_from_another_function():
    regress(lambda predicted, y: (predicted[:, 0].abs() * as_column(y)).mean())  # <- blame


@fault("broadcast")
def target_of_q_learning():
    def loss(values, rewards):
        goal = rewards + 0.9 * values.detach().max(1, keepdim=True).values  # <- blame
        return F.smooth_l1_loss(values[:, :1], goal)

    regress(loss, 3)


@fault("broadcast", "[12, 1, 2, 2] and [12, 2, 2] broadcast to [12, 12, 2, 2]")
def masks_without_a_channel():
    def loss(scores, _):
        return (scores.view(12, 1, 2, 2).sigmoid() * torch.rand(12, 2, 2)).sum()  # <- blame

    regress(loss, 4)


@fault("squashed-twice", "softmax is applied twice", "in module 1")
def softmax_into_cross_entropy():
    model = nn.Sequential(mlp(), nn.Softmax(1))
    train(adam(model), lambda: F.cross_entropy(model(batch()[0]), batch()[1]), 1)  # <- blame


@fault("squashed-twice", "cross_entropy gets")
def softmax_through_views():
    def loss(scores, _):
        shares = scores.view(12, 2, 3).softmax(-1)  # <- blame
        return F.cross_entropy(shares.transpose(1, 2).double(), torch.zeros(12, 2).long())

    regress(loss, 6)


@fault("squashed-twice", "sigmoid is applied twice")
def sigmoid_into_loss_with_logits():
    def loss(scores, y):
        shares = torch.sigmoid(scores)  # <- blame
        return nn.BCEWithLogitsLoss()(shares.squeeze(1), (y > 0).float())

    regress(loss)


@fault("squashed-twice", "log_softmax")
def softmax_into_nll_loss():
    regress(lambda scores, y: F.nll_loss(scores.softmax(1), (y > 0).long()), 2)  # <- blame


@look_alike
def all_pairs_asked_for():
    regress(lambda predicted, y: (y[:, None] - predicted.flatten()).abs().mean())


@look_alike
def all_pairs_against_a_column_made_earlier():
    column = torch.randn(12)[:, None]
    regress(lambda predicted, _: (column - predicted.flatten()).square().neg().exp().mean())


@look_alike
def all_pairs_of_two_predictions():
    regress(lambda predicted, _: (predicted - predicted[:, 0]).sigmoid().mean())


@look_alike
def pairs_that_are_reduced_by_rows():
    regress(lambda predicted, y: (predicted - y).square().amin(1).mean())


@look_alike
def as_many_learnt_thresholds_as_samples():
    thresholds = nn.Parameter(torch.randn(12))
    train(torch.optim.SGD([thresholds]), lambda: (torch.randn(12, 1) - thresholds).abs().mean())


@look_alike
def mask_of_pairs():
    regress(lambda predicted, y: ((y.reshape(-1, 1) > y) * (predicted - predicted.t())).mean())


@look_alike
def log_softmax_twice():
    regress(lambda scores, y: F.cross_entropy(scores.log_softmax(1), (y > 0).long()), 2)


@look_alike
def probabilities_scaled_up():
    regress(lambda scores, y: F.cross_entropy(20 * scores.softmax(1), (y > 0).long()), 2)


@look_alike
def columns_and_then_rows():
    regress(lambda scores, _: F.cross_entropy(scores.softmax(0), torch.arange(12)), 12)


@look_alike
def probabilities_as_the_target():
    regress(lambda scores, _: F.binary_cross_entropy_with_logits(scores, (2 * scores).sigmoid()))


@fault("broadcast")
def advantages_that_serve_two_losses():
    def loss(values, returns):
        advantages = returns - values  # <- blame
        return advantages.square().mean() - (values[:, 0] * advantages.detach()).mean()

    regress(loss)


@fault("broadcast")
def clipped_objective():
    def loss(scores, gains):
        return torch.min(scores * gains, scores.clamp(0.8, 1.2) * gains).mean()  # <- blame

    regress(loss)


@fault("broadcast")
def one_batch_for_all_steps():
    model, x, y = mlp(1), batch()[0], torch.randn(12)
    train(adam(model), lambda: (model(x) - y).abs().mean())  # <- blame


@look_alike
def outer_product_with_a_target_for_each_pair():
    wanted = torch.randn(12, 12)
    regress(lambda predicted, times: F.mse_loss(predicted * times.exp(), wanted))


@look_alike
def as_many_fixed_offsets_as_samples():
    offsets = torch.linspace(-1, 1, 12)
    regress(lambda predicted, _: (predicted - 0.1 * offsets).abs().mean())


@look_alike
def ranking_against_scores_without_a_graph():
    model = mlp(1)
    negatives = torch.no_grad()(lambda: model(batch()[0]).view(-1))
    train(adam(model), lambda: (1 - model(batch()[0]) + negatives()).relu().mean())


@fault("broadcast")
def behind_a_cached_embedding():
    trunk, head = mlp(6), mlp(1)
    optimizer = adam(trunk, head)
    for _ in range(4):
        x = batch()[0]
        with torch.no_grad():
            cached = trunk(x)
        cached = cached.detach().requires_grad_()
        error = head(cached) - x[:, 0]  # <- blame
        optimizer.zero_grad()
        error.square().mean().backward()
        trunk(x).backward(cached.grad)
        optimizer.step()


@pytest.mark.parametrize("program", programs.faulty)
def test_the_line_is_named(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_left_alone(program):
    assert_quiet(program)
