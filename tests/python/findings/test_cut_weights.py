"""Weights that an optimizer holds, and that no gradient reaches."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.findings import Programs, adam, assert_found, assert_quiet, batch, fit, mlp, train

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs", "ignore:To copy construct")


def through(link, hidden=6):
    model = nn.ModuleDict({"trunk": mlp(hidden), "head": mlp()})
    train(adam(model), lambda: fit(lambda x: model.head(link(model.trunk, x))))


@fault("cut-weight", "trunk.0.weight", "NumPy")
def numpy():
    def link(trunk, x):
        features = trunk(x).detach().numpy()  # <- blame
        return torch.from_numpy(np.sort(features))

    through(link)


@fault("cut-weight", "NumPy")
def numpy_in_a_helper():
    def to_array(tensor):
        return tensor.numpy(force=True)  # <- blame

    through(lambda trunk, x: x + torch.as_tensor(to_array(trunk(x)) * 2))


@fault("cut-weight", "copies the values")
def copied():
    through(lambda trunk, x: torch.tensor(trunk(x), dtype=torch.float32))  # <- blame


@fault("cut-weight", "Python number")
def list_of_scalars():
    model = nn.Linear(6, 3)
    model.angle = nn.Parameter(torch.tensor(0.3))

    def scores(x):
        scales = torch.tensor([model.angle.cos(), model.angle.sin(), 1])  # <- blame
        return model(x) * scales

    train(adam(model), lambda: fit(scores))


@fault("cut-weight", "straight through")
def threshold():
    through(lambda trunk, x: x * (trunk(x).sigmoid() > 0.5).float())  # <- blame


@fault("cut-weight")
def boolean_gate():
    scale = nn.Parameter(torch.ones(()))
    through(lambda trunk, x: (x * scale) * (trunk(x) > 0))  # <- blame


@fault("cut-weight")
def one_hot_choice():
    through(lambda trunk, x: x * F.one_hot(trunk(x).argmax(1), 6).float())  # <- blame


@fault("cut-weight")
def rounded_by_a_cast():
    through(lambda trunk, x: (8 * trunk(x)).long().float())  # <- blame


@fault("cut-by-checkpoint", "trunk.0.weight", "use_reentrant=False")
def reentrant_checkpoint():
    through(lambda trunk, x: checkpoint(trunk, x, use_reentrant=True))  # <- blame


@fault("cut-by-checkpoint")
def first_segment_of_a_sequence():
    sequential = torch.utils.checkpoint.checkpoint_sequential
    through(lambda trunk, x: sequential(trunk, 2, x, use_reentrant=True))  # <- blame


@fault("flat-op", "trunk.0.weight", "round")
def rounded():
    through(lambda trunk, x: trunk(x).round())  # <- blame


@fault("flat-op", "sign", "weight")
def binary_weights():
    layer, head = nn.Linear(6, 6), mlp()
    train(adam(layer, head), lambda: fit(lambda x: head(x @ layer.weight.sign())))  # <- blame


@fault("flat-op", "[12, 1]", "sigmoid")
def softmax_of_one_score():
    through(lambda trunk, x: x * trunk(x).softmax(-1), hidden=1)  # <- blame


@fault("flat-op", "[12, 2, 1]")
def pooling_over_the_wrong_axis():
    def pool(score, x):
        sequence = torch.stack([x, -x], 1)
        return (sequence * F.softmax(score(sequence).tanh(), dim=2)).sum(1)  # <- blame

    through(pool, hidden=1)


@fault("flat-op")
def softmax_after_the_best_is_picked():
    through(lambda router, x: x * router(x).topk(1).values.softmax(-1))  # <- blame


@fault("flat-op")
def share_of_one_expert():
    def route(router, x):
        shares = router(x).softmax(-1).topk(1).values
        shares /= shares.sum(-1, keepdim=True)  # <- blame
        return x * shares

    through(route)


@look_alike
def frozen_by_detach():
    through(lambda trunk, x: trunk(x).detach())


@look_alike
def frozen_by_data():
    through(lambda trunk, x: trunk(x).data)


@look_alike
def frozen_and_then_through_numpy():
    def link(trunk, x):
        with torch.no_grad():
            features = trunk(x)
        return torch.from_numpy(features.numpy() * 2)

    through(link)


@look_alike
def never_used():
    through(lambda _, x: x)


@look_alike
def only_logged_through_numpy():
    log = []

    def link(probe, x):
        log.append(probe(x).detach().numpy().mean())
        return x + torch.from_numpy(np.ones(6, np.float32))

    through(link)


@look_alike
def labels_from_a_teacher():
    teacher, student = mlp(), mlp()

    def loss():
        x = batch()[0]
        labels, marks = teacher(x).argmax(1), (teacher(x) > 0).float()
        is_sure = (teacher(x).amax(1) > 0).float()
        each = F.cross_entropy(student(x), labels, reduction="none")
        by_hand = (F.one_hot(labels, 3) * student(x).log_softmax(1)).mean()
        binary = F.binary_cross_entropy_with_logits(student(x), marks)
        return (each * is_sure).mean() - by_hand + binary

    train(adam(teacher, student), loss)


@look_alike
def checkpoint_under_no_grad():
    through(torch.no_grad()(lambda trunk, x: checkpoint(trunk, x, use_reentrant=True)))


@look_alike
def checkpoint_and_then_detach():
    through(lambda trunk, x: checkpoint(trunk, x, use_reentrant=True).detach())


@look_alike
def checkpoint_with_a_live_input():
    through(lambda trunk, x: checkpoint(trunk, x.requires_grad_(), use_reentrant=True))


@look_alike
def frozen_inside_a_checkpoint():
    through(lambda trunk, x: checkpoint(torch.no_grad()(trunk), x, use_reentrant=False))


@look_alike
def rounded_straight_through():
    def link(trunk, x):
        code = trunk(x)
        return code.round() + code - code.detach()

    through(link)


@look_alike
def rounded_with_a_hook():
    def link(trunk, x):
        code, gradients = trunk(x), []
        rounded = code.round()
        rounded.register_hook(gradients.append)
        code.register_hook(lambda _: gradients[0])
        return rounded

    through(link)


@look_alike
def sequence_of_one_token():
    def pool(score, x):
        shares = score(x[:, None]).squeeze(-1).softmax(1)
        return x * shares

    through(pool, hidden=1)


@look_alike
def two_experts_for_each_token():
    def route(router, x):
        shares = router(x).softmax(-1).topk(2).values
        return x * (shares / shares.sum(-1, keepdim=True))[:, :1]

    through(route)


@fault("cut-weight", "NumPy")
def numpy_behind_a_conjugate():
    def link(trunk, x):
        bands = trunk(x).detach().numpy()  # <- blame
        return x + torch.from_numpy(np.tanh(bands))

    model = nn.ModuleDict({"trunk": mlp(6), "head": mlp()})

    def scores(x):
        real = model.head(link(model.trunk, x))
        return torch.complex(real, real).conj().mul(0.5j).imag

    train(adam(model), lambda: fit(scores))


@fault("cut-weight", "NumPy")
def numpy_in_a_line_that_validation_runs_too():
    model = nn.ModuleDict({"trunk": mlp(6), "head": mlp()})

    def scores(x):
        bands = model.trunk(x).detach().numpy()  # <- blame
        return model.head(x + torch.from_numpy(np.tanh(bands)))

    train(adam(model), lambda: fit(scores), after=torch.no_grad()(lambda: fit(scores)))


@fault("cut-weight", "NumPy")
def numpy_before_the_pass_of_a_critic():
    model, critic = nn.ModuleDict({"trunk": mlp(6), "head": mlp(6)}), mlp()
    critics = adam(critic)

    def loss():
        x = batch()[0]
        bands = model.trunk(x).detach().numpy()  # <- blame
        made = model.head(x + torch.from_numpy(np.tanh(bands)))
        train(critics, lambda: critic(made.detach()).mean(), steps=1)
        return -critic(made).mean()

    train(adam(model), loss)


@pytest.mark.parametrize("program", programs.faulty)
def test_the_line_is_named(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_left_alone(program):
    assert_quiet(program)
