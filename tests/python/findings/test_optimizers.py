"""Optimizers that hold the right weights, but whose steps go wrong."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.findings import (
    STEPS,
    Programs,
    adam,
    assert_found,
    assert_quiet,
    batch,
    fit,
    mlp,
    train,
)

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike


@fault("never-cleared", "inside the closure")
def closure_that_never_clears():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=8)

    def closure():
        loss = model(torch.ones(6)).square().sum()
        loss.backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)  # <- blame
        optimizer.zero_grad()


def clear_early(clear):
    model = mlp()
    optimizer = adam(model)
    for _ in range(STEPS):
        fit(model).backward()
        clear(model, optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


@fault("cleared-early", "0.weight")
def cleared_by_the_optimizer():
    clear_early(lambda _, optimizer: optimizer.zero_grad())  # <- blame


@fault("cleared-early")
def zeroed_by_the_model():
    clear_early(lambda model, _: model.zero_grad(set_to_none=False))  # <- blame


@fault("never-cleared", "0.weight")
def other_optimizer_cleared():
    encoder, decoder = mlp(6), mlp()
    first, second = adam(encoder), adam(decoder)
    for _ in range(STEPS):
        first.zero_grad()
        fit(lambda x: decoder(encoder(x))).backward()
        first.step()
        second.step()  # <- blame


@fault("never-cleared", "the gradient of bias is")
def one_weight_outside_the_cleared_model():
    model, extra = mlp(), nn.Linear(3, 3)
    optimizer = torch.optim.SGD([*model.parameters(), extra.bias], lr=0.01)
    for _ in range(STEPS):
        model.zero_grad()
        for _ in range(2):
            fit(lambda x: model(x) + extra.bias).backward()
        optimizer.step()  # <- blame


@fault("never-cleared")
def closure_that_clears_nothing():
    model = mlp()
    optimizer = adam(model)
    for _ in range(STEPS):
        optimizer.step(lambda: fit(model).backward())  # <- blame


def in_bfloat16(make_optimizer, after=lambda _: None, steps=STEPS):
    model = nn.Sequential(nn.RMSNorm(6), nn.Linear(6, 3, bias=False)).bfloat16()
    optimizer = make_optimizer(model)
    train(
        optimizer, lambda: fit(lambda x: model(x.bfloat16()).float()), steps, lambda: after(model)
    )


@fault("lost-to-rounding", "0.weight does not learn", "bfloat16", "0.001", line="step")
def norm_in_bfloat16():
    in_bfloat16(lambda model: adam(model, lr=1e-3))


@fault("lost-to-rounding", line="step")
def once_the_warm_up_is_over():
    schedules = []

    def warm(model):
        optimizer = adam(model, lr=1e-3)
        schedules.append(torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=25))
        return optimizer

    in_bfloat16(warm, lambda _: schedules[0].step(), 60)


@fault("zero-rate", "latest step")
def schedule_in_epochs_stepped_in_batches():
    model = mlp()
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: max(0, 1 - epoch / 40))
    train(optimizer, lambda: fit(model), 60, lambda: schedule.step())  # <- blame


@fault("zero-rate", "has not been stepped")
def step_of_the_schedule_never_reached():
    model = mlp()
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)  # <- blame
    train(optimizer, lambda: fit(model), after=lambda: model.training or schedule.step())


@fault("zero-rate", "param_groups", line="step")
def rate_set_by_hand():
    model = mlp()
    optimizer = adam(model)
    train(optimizer, lambda: fit(model), after=lambda: optimizer.param_groups[0].update(lr=0))


@fault("cleared-early")
def model_cleared_between_two_steps():
    model = nn.Sequential(mlp(6), mlp())
    first, second = adam(model[0]), adam(model[1])
    for _ in range(STEPS):
        fit(model).backward()
        first.step()
        model.zero_grad()  # <- blame
        second.step()


@look_alike
def frozen_by_dropping_gradients():
    clear_early(lambda model, _: [setattr(each, "grad", None) for each in model.parameters()])


@look_alike
def gradients_cleared_and_then_written_back():
    def reproject(model, optimizer):
        saved = [each.grad.clone() for each in model.parameters()]
        optimizer.zero_grad(set_to_none=False)
        for weight, gradient in zip(model.parameters(), saved, strict=True):
            weight.grad.add_(gradient)

    model = mlp()
    optimizer = adam(model)
    for _ in range(STEPS):
        optimizer.zero_grad(set_to_none=False)
        fit(model).backward()
        reproject(model, optimizer)
        optimizer.step()


@look_alike
def momentum_kept_in_the_gradient():
    model = mlp()
    optimizer = adam(model)
    for _ in range(STEPS):
        fit(model).backward()
        optimizer.step()
        for weight in model.parameters():
            weight.grad.data.mul_(0.5)


@look_alike
def gradient_cleared_through_numpy():
    model = mlp()
    optimizer = adam(model)
    for _ in range(STEPS):
        fit(model).backward()
        optimizer.step()
        for weight in model.parameters():
            weight.grad.numpy().fill(0)


@look_alike
def critic_zeroed_after_the_generators_pass():
    generator, critic = mlp(6), mlp(1)
    for_generator, for_critic = adam(generator), adam(critic)
    for _ in range(STEPS):
        for optimizer, sign in ((for_critic, 1), (for_generator, -1)):
            optimizer.zero_grad(set_to_none=False)
            (sign * critic(generator(batch()[0])).square().mean()).backward()
            optimizer.step()


@look_alike
def line_search():
    model, (x, labels) = mlp(), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), labels)
        loss.backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)


@look_alike
def bfloat16_at_a_rate_that_shows():
    in_bfloat16(lambda model: adam(model, lr=1e-2))


@look_alike
def bfloat16_held_at_a_limit():
    in_bfloat16(lambda model: adam(model, lr=1e-2), lambda model: model[0].weight.data.fill_(1))


@look_alike
def warm_up_from_zero_by_epochs():
    model = mlp()
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch / 5)
    for _ in range(2):
        train(optimizer, lambda: fit(model))
        schedule.step()


@look_alike
def warm_up_from_zero_by_hand():
    model = mlp()
    optimizer = adam(model)
    for epoch in range(2):
        optimizer.param_groups[0]["lr"] = 0.01 * epoch
        train(optimizer, lambda: fit(model))


@look_alike
def one_optimizer_held_at_zero():
    trunk, head = mlp(6), mlp()
    held = adam(trunk, lr=0)
    train(
        adam(head),
        lambda: fit(lambda x: head(trunk(x))),
        after=lambda: (held.step(), held.zero_grad()),
    )


@look_alike
def optimizer_that_accumulates():
    class EveryEighth(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            if self.calls % 8 == 0:
                super().step()
                self.zero_grad()

    model = mlp()
    optimizer = EveryEighth(model.parameters())
    for _ in range(STEPS):
        fit(model).backward()
        optimizer.step()


def never_clear(make_optimizer):
    model = mlp()
    optimizer = make_optimizer(model.parameters())
    for _ in range(STEPS):
        fit(model).backward()
        optimizer.step()  # <- blame


@fault("never-cleared")
def never_cleared_under_a_fused_kernel():
    never_clear(lambda weights: torch.optim.AdamW(weights, fused=True))


@fault("never-cleared")
def never_cleared_under_momentum_that_is_added_in_place():
    never_clear(lambda weights: torch.optim.SGD(weights, 1e-3, 0.9, nesterov=True, foreach=True))


@fault("cleared-early")
def cleared_early_beside_a_critic():
    model, critic = mlp(6), mlp()
    own, critics = adam(model), adam(critic)
    for _ in range(STEPS):
        critics.zero_grad()
        fit(critic).backward()
        critics.step()
        fit(lambda x: critic(model(x))).backward()
        own.zero_grad()  # <- blame
        own.step()


@fault("zero-rate", line="step")
def rate_of_zero_on_a_thread_that_ends():
    model = mlp()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(train, adam(model, lr=0.0), lambda: fit(model)).result()


@fault("lost-to-rounding")
def rounding_in_the_last_of_three_optimizers():
    trunk, head = mlp(6), mlp()
    coarse = nn.Parameter(torch.ones(6, dtype=torch.bfloat16))
    optimizers = adam(trunk), adam(head), torch.optim.Adam([coarse], 1e-5)
    for _ in range(STEPS):
        fit(lambda x: head(trunk(x) * coarse)).backward()
        for optimizer in optimizers:
            optimizer.step()  # <- blame
            optimizer.zero_grad()


@fault("cleared-early")
def cleared_early_after_gradient_caching():
    model = mlp(6)
    optimizer = adam(model)
    for _ in range(STEPS):
        x = batch()[0]
        with torch.no_grad():
            cached = model(x)
        cached.requires_grad_().square().mean().backward()
        model(x).backward(cached.grad)
        optimizer.zero_grad()  # <- blame
        optimizer.step()


@fault("dead-loss-term")
def generator_that_steps_once_for_five_steps_of_its_critic():
    model, critic = mlp(6), mlp()
    critics = adam(critic)

    def loss():
        train(critics, lambda: fit(critic), steps=5)
        penalty = model[0].weight.abs().sum().detach()  # <- blame
        return fit(lambda x: critic(model(x))) + 0.1 * penalty

    train(adam(model), loss, steps=6)


@pytest.mark.parametrize("program", programs.faulty)
def test_the_line_is_named(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_left_alone(program):
    assert_quiet(program)
