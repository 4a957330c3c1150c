"""Weights that the model uses, but that no optimizer holds."""

import copy

import pytest
import torch
from torch import nn

from support.findings import (
    STEPS,
    Programs,
    adam,
    assert_found,
    assert_quiet,
    fit,
    mlp,
    train,
)

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(6, 6)

    def forward(self, x):
        return x + self.inner(x)


class Hider(nn.Module):
    def __init__(self, hidden=None):
        super().__init__()
        self.head, self.hidden = mlp(), hidden or []
        for _ in range(0 if hidden else 2):
            self.hidden.append(Block())  # <- appended

    def forward(self, x):
        for each in self.hidden.values() if isinstance(self.hidden, dict) else self.hidden:
            x = each(x) if isinstance(each, nn.Module) else x * each
        return self.head(x)


def train_whole(model, **options):
    train(adam(model), lambda: fit(model), **options)


@fault("unregistered-parameter", "hidden[0].inner.weight", "ModuleList", line="appended")
def blocks_in_a_list():
    train_whole(Hider())


@fault("unregistered-parameter", "0.hidden['en'].weight", "ModuleDict")
def layers_in_a_dictionary():
    train_whole(nn.Sequential(Hider({"en": nn.Linear(6, 6)})))  # <- blame


@fault("unregistered-parameter", "hidden[0]")
def bare_parameters():
    train_whole(Hider([nn.Parameter(torch.randn(6))]))  # <- blame


@fault("unregistered-parameter")
def copies_of_a_layer():
    layer = nn.Linear(6, 6)
    train_whole(Hider([copy.deepcopy(layer) for _ in range(2)]))  # <- blame


@fault("stale-optimizer", "2.weight")
def head_replaced_and_then_cast():
    model = mlp(5)
    optimizer = adam(model)
    model[2] = nn.Linear(8, 3)  # <- blame
    model.double()
    train(optimizer, lambda: fit(lambda x: model(x.double())))


@fault("stale-optimizer", "0.weight", "holds only frozen weights")
def optimizer_of_a_frozen_head():
    model = mlp()
    model[2].requires_grad_(False)  # <- blame
    train(adam(model[2]), lambda: fit(model))


@fault("stale-optimizer", "after the optimizer")
def frozen_model_replaced():
    model = mlp()
    optimizer = adam(model)
    model.requires_grad_(False)
    model = Hider([torch.ones(6)])  # <- blame
    train(optimizer, lambda: fit(model))


@fault("stale-optimizer", "bias")
def wrapped_anew_late_in_the_run():
    model = nn.Linear(6, 3)
    optimizer = adam(model)
    train(optimizer, lambda: fit(model), 40)
    model.bias = nn.Parameter(model.bias.data)  # <- blame
    train(optimizer, lambda: fit(model))


@fault("stale-optimizer")
def checkpoint_assigned():
    model = mlp()
    optimizer = adam(model)
    model.load_state_dict(mlp().state_dict(), assign=True)  # <- blame
    train(optimizer, lambda: fit(model))


@fault("stale-optimizer", "after the optimizer")
def model_built_again_for_each_fold():
    model = Hider([torch.ones(6)])
    optimizer = adam(model)
    train(optimizer, lambda: fit(model), 30)
    model = Hider([torch.ones(6)])  # <- blame
    train(optimizer, lambda: fit(model))


@fault("stale-optimizer", "after the optimizer")
def model_copied():
    model = mlp()
    optimizer = adam(model)
    copied = copy.deepcopy(model)  # <- blame
    train(optimizer, lambda: fit(copied))


@fault("stale-optimizer", "was not given")
def optimizer_of_the_target_network():
    online, target = mlp(), mlp()
    optimizer = torch.optim.SGD(target.parameters(), lr=0.1)  # <- blame
    train(optimizer, lambda: fit(online))


@fault("unregistered-parameter", "gain does not learn", "converted copy")
def parameter_that_is_converted():
    model = mlp()
    model.gain = nn.Parameter(torch.ones(3, dtype=torch.float64)).float()  # <- blame
    train(adam(model), lambda: fit(lambda x: model(x) * model.gain))


@fault("stale-optimizer", "after the optimizer")
def model_built_again_at_once():
    optimizer = adam(Block())
    model = Block()  # <- blame
    train(optimizer, lambda: fit(model))


@look_alike
def teacher_hidden_in_a_list():
    train_whole(Hider([Block().eval(), Block().eval()]))


@look_alike
def points_in_a_list_that_need_gradients():
    train_whole(Hider([torch.ones(6, requires_grad=True)]))


@look_alike
def list_of_layers_that_are_also_registered():
    model = Hider()
    model.registered = nn.ModuleList(model.hidden)
    train(adam(model.head), lambda: fit(model))


@look_alike
def list_with_an_optimizer_that_starts_later():
    model = Hider()
    later = adam(*model.hidden)
    train_whole(model)
    later.step()


@look_alike
def list_updated_by_hand():
    model = Hider([nn.Parameter(torch.ones(6))])
    weight = model.hidden[0]
    train_whole(model, after=lambda: weight.data.sub_(weight.grad, alpha=1e-3))


@look_alike
def head_replaced_and_added():
    model = mlp(5)
    optimizer = adam(model)
    model[2] = nn.Linear(8, 3)
    optimizer.add_param_group({"params": model[2].parameters()})
    train(optimizer, lambda: fit(model))


@look_alike
def head_replaced_for_a_new_optimizer():
    model = mlp()
    first = adam(model)
    train(first, lambda: fit(model))
    model[2] = nn.Linear(8, 3)
    train(adam(model[2]), lambda: fit(model))


@look_alike
def weight_parametrised_after_the_optimizer():
    model = mlp()
    optimizer = adam(model)
    nn.utils.parametrizations.spectral_norm(model[0])
    train(optimizer, lambda: fit(model))


@look_alike
def master_weights():
    model = mlp()
    masters = [nn.Parameter(each.detach().clone()) for each in model.parameters()]
    optimizer = torch.optim.Adam(masters)
    for _ in range(STEPS):
        model.zero_grad()
        fit(model).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.clone()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


@look_alike
def optimizer_that_waits_for_its_turn():
    trunk, head, unused = mlp(6), mlp(), nn.Linear(5, 5)
    waiting = adam(unused)
    train(adam(head), lambda: fit(lambda x: head(trunk(x))), after=waiting.step)


@look_alike
def one_module_kept_out_of_the_checkpoint():
    train_whole(Hider([Block()]))


@look_alike
def critic_that_has_no_loss_yet():
    model = nn.Sequential(mlp(6), mlp())
    for_critic = adam(model[1])
    train(
        adam(model[0]),
        lambda: fit(model),
        after=lambda: (for_critic.zero_grad(), for_critic.step()),
    )


@pytest.mark.parametrize("program", programs.faulty)
def test_the_line_is_named(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_left_alone(program):
    assert_quiet(program)
