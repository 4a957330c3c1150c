"""Terms of a loss, and whole losses, that have lost their graph."""

import math

import numpy as np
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


def with_term(term_of, steps=STEPS):
    model = mlp()

    def loss():
        x, labels = batch()
        scores = model(x)
        return F.cross_entropy(scores, labels) + 0.1 * term_of(scores, model)

    train(adam(model), loss, steps)


@fault("dead-loss-term", "0.weight", "Python number", "joins the loss")
def item():
    with_term(lambda scores, _: scores.square().mean().item())  # <- blame


@fault("dead-loss-term", "detach()")
def detached():
    with_term(lambda scores, _: scores.detach().square().mean())  # <- blame


@fault("dead-loss-term", ".data")
def penalty_on_data():
    with_term(lambda _, model: sum(p.data.norm() for p in model.parameters()))  # <- blame


@fault("dead-loss-term")
def sum_of_items():
    with_term(lambda _, model: sum(p.norm().item() for p in model.parameters()))  # <- blame


@fault("dead-loss-term")
def items_of_two_lines():
    model = mlp()

    def loss():
        scores = model(batch()[0])
        first = scores.abs().mean().item()  # <- blame
        second = scores.std().item()
        return fit(model) + (first + 2 * math.sqrt(second))

    train(adam(model), loss)


@fault("dead-loss-term", "NumPy")
def float_of_numpy():
    def roughness(scores):
        values = scores.detach().numpy()  # <- blame
        return float(np.abs(np.diff(values)).mean())

    model = mlp()
    train(adam(model), lambda: fit(model) + roughness(model(batch()[0])))


@fault("dead-loss-term", "NumPy")
def tensor_of_numpy():
    def roughness(scores, _):
        values = scores.detach().cpu().numpy()  # <- blame
        return torch.tensor(np.abs(np.diff(values)).mean())

    with_term(roughness)


@fault("dead-loss-term", "copies the values")
@pytest.mark.filterwarnings("ignore:To copy construct")
def copied():
    with_term(lambda scores, _: torch.tensor(scores.square().mean()))  # <- blame


@fault("dead-loss-term")
def list_of_losses():
    with_term(lambda scores, _: torch.tensor([scores.std(), scores.mean()]).sum())  # <- blame


@fault("dead-loss-term", "switched off")
def under_no_grad():
    judge = mlp().requires_grad_(False)

    def perceptual(scores, _):
        with torch.no_grad():
            seen = judge(scores.repeat(1, 2))  # <- blame
        return seen.square().mean()

    with_term(perceptual)


@fault("dead-loss-term", "argmax")
def error_rate():
    with_term(lambda scores, _: (scores.argmax(1) != 0).float().mean())  # <- blame


@fault("dead-loss-term")
def stacked_and_added_in_place():
    model = mlp()

    def loss():
        total = torch.zeros(())
        total += torch.stack([fit(model), model(batch()[0]).std().detach()]).sum()  # <- blame
        return total / 2

    train(adam(model), loss)


@fault("dead-loss-term")
def kept_on_the_module_with_a_changing_weight():
    class Model(nn.Linear):
        def forward(self, x):
            scores = super().forward(x)
            self.penalty = scores.square().mean().item()  # <- blame
            return scores

    model, betas = Model(6, 3), iter(np.linspace(0.1, 1, STEPS).tolist())
    train(adam(model), lambda: fit(model) + next(betas) * model.penalty)


@fault("dead-loss-term")
def added_after_a_warm_up():
    model, steps = mlp(), iter(range(1000))

    def loss():
        total = fit(model)
        if next(steps) > 40:
            total = total + model(batch()[0]).std().detach()  # <- blame
        return total

    train(adam(model), loss, 50)


@fault("dead-loss-term")
def in_the_generator_of_a_gan():
    generator, critic = mlp(6), mlp(1)
    for_generator, for_critic = adam(generator), adam(critic)
    for _ in range(8):
        real = batch()[0]
        fake = generator(torch.randn(12, 6))
        train(for_critic, lambda: critic(fake.detach()).mean() - critic(real).mean(), 1)  # noqa: B023
        likeness = F.l1_loss(fake.detach(), real)  # <- blame
        train(for_generator, lambda: likeness - critic(fake).mean(), 1)  # noqa: B023


@fault("revived-loss", "0.weight", "requires_grad=True")
def revived_item():
    model = mlp()
    train(adam(model), lambda: torch.tensor(fit(model).item(), requires_grad=True))  # <- blame


@fault("revived-loss", "argmax")
def revived_accuracy():
    model = mlp()

    def loss():
        x, labels = batch()
        predicted = model(x).argmax(1).float()  # <- blame
        error = F.mse_loss(predicted, labels.float())
        error.requires_grad = True
        return error

    train(adam(model), loss)


@fault("revived-loss")
def revived_scores():
    model = mlp()

    def loss():
        x, labels = batch()
        scores = torch.autograd.Variable(model(x).data, requires_grad=True)  # <- blame
        return F.cross_entropy(scores, labels)

    train(adam(model), loss)


@fault("revived-loss", "given requires_grad afterwards")
def revived_with_all_frozen():
    model = mlp().requires_grad_(False)

    def loss():
        x, labels = batch()
        return F.cross_entropy(model(x), labels).requires_grad_()  # <- blame

    train(adam(model), loss)


@fault("revived-loss", "a term of the loss")
def revived_beside_a_live_term():
    with_term(lambda scores, _: scores.std().detach().requires_grad_())  # <- blame


@look_alike
def logged_and_rescaled():
    model, log = mlp(), []

    def loss():
        value = fit(model)
        log.append((value.item(), model(batch()[0]).argmax(1).float().mean().item()))
        return value / value.item() + value / value.detach() + 1.0 + 0.01 * len(log)

    train(adam(model), loss)


@look_alike
def reads_as_another_cost():
    def term(scores, _):
        hard, soft = (scores > 0).float().mean(), scores.sigmoid().mean()
        return hard + (soft - soft.detach())

    with_term(term)


@look_alike
def straight_through_at_the_end():
    def term(scores, _):
        soft = scores.sigmoid().mean()
        return soft + ((scores > 0).float().mean() - soft).detach()

    with_term(term)


@look_alike
def entropy_of_soft_labels():
    def term(scores, model):
        wanted = model(batch()[0]).softmax(1).detach()
        return (wanted * wanted.log()).sum() - (wanted * scores.log_softmax(1)).sum()

    with_term(term)


@look_alike
def switched_off():
    with_term(lambda scores, _: 0 * scores.detach().mean())


@look_alike
def running_baseline():
    model, baseline = mlp(), torch.zeros(())

    def loss():
        nonlocal baseline
        value = fit(model)
        shifted = value - baseline
        baseline = 0.9 * baseline + 0.1 * value.detach()
        return shifted

    train(adam(model), loss)


@look_alike
def term_with_a_pass_of_its_own():
    model = mlp()
    optimizer = adam(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        early, late = fit(model), fit(model)
        early.backward()
        (fit(model) + early.detach() + late.item()).backward()
        late.backward()
        optimizer.step()


@look_alike
def frozen_judge():
    judge = mlp().requires_grad_(False)
    with_term(lambda *_: judge(batch()[0]).mean())


@look_alike
def custom_function_through_numpy():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.tensor(np.square(x.detach().numpy()).sum())

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient * ctx.saved_tensors[0]

    with_term(lambda scores, _: Square.apply(scores))


@look_alike
def gradient_sent_on_by_hand():
    model = mlp()
    optimizer = adam(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scores = model(batch()[0])
        held = scores.detach().requires_grad_()
        (fit(model) + held.square().mean()).backward()
        scores.backward(held.grad)
        optimizer.step()


@look_alike
def penalty_on_the_gradient_of_an_input():
    def term(_, model):
        x = model(batch()[0]).detach().repeat(1, 2).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    with_term(term)


@fault("dead-loss-term", "create_graph=True")
def gradient_penalty_without_its_graph():
    def term(_, model):
        x = batch()[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x)  # <- blame
        return (slope.norm(dim=1) - 1).square().mean()

    with_term(term)


@fault("dead-loss-term", "without their graph", "2 more weights")
def penalty_on_the_state_dict():
    with_term(lambda _, model: sum(map(torch.norm, model.state_dict().values())))  # <- blame


@look_alike
def factories_that_take_a_shape():
    def term(scores, _):
        total = scores.new_ones(()) + torch.rand_like(scores).mean() + scores.histc().std()
        return total + torch.full_like(scores.detach().mean(), 2)

    with_term(term)


@look_alike
def shifted_log_sum_exp():
    def term(scores, _):
        peak = scores.max().item()
        return peak + (scores - peak).exp().sum().log()

    with_term(term)


@look_alike
def no_confident_sample_yet():
    def term(scores, _):
        with torch.no_grad():
            is_sure = scores.softmax(1).amax(1) > 0.99
        return is_sure.float().sum()

    with_term(term)


@look_alike
def less_the_loss_of_a_reference():
    model = mlp()
    train(adam(model), lambda: fit(model) - torch.no_grad()(fit)(model))


@look_alike
def critics_score_of_real_data_in_the_generators_loss():
    generator, critic = mlp(6), mlp(1)
    for_generator, for_critic = adam(generator), adam(critic)

    def distance(judge):
        return judge(batch()[0]).mean() - critic(generator(batch()[0])).mean()

    for _ in range(STEPS):
        train(for_critic, lambda: -distance(critic), 1)
        train(for_generator, lambda: distance(torch.no_grad()(critic)), 1)


@fault("revived-loss")
def revived_before_two_optimizers():
    trunk, head = mlp(6), mlp()
    optimizers = adam(trunk), adam(head)
    for _ in range(STEPS):
        loss = fit(lambda x: head(trunk(x)))
        size = trunk(batch()[0]).square().mean()
        extra = torch.tensor(size.item(), requires_grad=True)  # <- blame
        (loss + extra).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@fault("revived-loss")
def revived_and_then_logged():
    model, log = mlp(), {}

    def criterion():
        loss = fit(model)
        loss = torch.tensor(loss.item(), requires_grad=True)  # <- blame
        return loss  # noqa: RET504

    optimizer = adam(model)
    for _ in range(STEPS):
        loss = criterion()
        log["loss"] = loss.item()
        loss.backward()
        optimizer.step()


@fault("dead-loss-term")
def items_in_a_function_that_validation_calls_too():
    model = mlp()

    def loss():
        parts = [row.mean().item() for row in model(batch()[0])[:2]]  # <- blame
        return fit(model) + torch.tensor(parts).sum()

    optimizer = adam(model)
    for step in range(5):
        train(optimizer, loss, steps=1)
        if step % 2 == 1:
            loss()


@pytest.mark.parametrize("program", programs.faulty)
def test_the_line_is_named(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_left_alone(program):
    assert_quiet(program)
