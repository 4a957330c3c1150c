"""A computed NaN that leaves torch."""

import io
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import torchblame
from support import pass_scanned_steps
from support.findings import (
    Programs,
    adam,
    assert_found,
    assert_quiet,
    batch,
    findings_of,
    fit,
    mlp,
    train,
)

programs = Programs()
fault, look_alike = programs.fault, programs.look_alike


def spoiled(device="cpu"):
    return torch.tensor([-1.0, 4.0], device=device).sqrt()  # <- born


@fault("escaped-nan", "as a Python number", "square root", line="born")
def item():
    best = 1.0
    return spoiled().mean().item() < best


@fault("escaped-nan", line="born")
def formatted_after_a_comparison():
    score = spoiled().mean()
    return score < 1 or f"{score:.3f}"


@fault("escaped-nan", "for NumPy", line="born")
def numpy():
    return np.asarray(spoiled()).mean()


@fault("escaped-nan", "in a list", line="born")
def tolist():
    return spoiled().tolist()


@fault("escaped-nan", line="born")
def printed():
    return repr(spoiled())


@fault("escaped-nan", "in a saved file", line="born")
def saved():
    torch.save({"state": [{"average": nn.Parameter(spoiled())}]}, io.BytesIO())


@fault("escaped-nan", "overflow")
def from_an_inf():
    large = torch.tensor([100.0]).exp()  # <- blame
    return (large / large).item()


@fault("escaped-nan", line="born")
def while_another_value_is_tested():
    def training_loss():
        loss = torch.ones(()).item()
        assert not math.isnan(loss)

    def validation_loss():
        loss = spoiled().sum().item()
        return loss + 1

    return training_loss(), validation_loss()


@look_alike
def reduced_a_moment_later():
    recall = spoiled()
    return recall.tolist(), recall.nanmean().item()


@look_alike
def summed_without_it():
    recall = spoiled()
    return recall.numpy(), recall.nansum()


@look_alike
def examined_first():
    recall = spoiled()
    return torch.isfinite(recall).all() or recall.tolist()


@look_alike
def examined_in_python():
    score = spoiled().sum().item()
    return math.isnan(score)


@look_alike
def compared_with_itself():
    return [each for each in spoiled().tolist() if each == each]


@look_alike
def reduced_in_numpy_by_the_caller():
    def recalls():
        return spoiled().numpy()

    everything = [recalls() for _ in range(3)]
    return np.nanmean(np.stack(everything))


@look_alike
def examined_by_a_helper_later():
    class Meter:
        def note(self, value):
            self.latest = value

        def is_usable(self):
            return np.isfinite(self.latest)

    meter = Meter()
    meter.note(value=spoiled().sum().item())
    return meter.is_usable()


@look_alike
def written_on_purpose():
    return torch.full((2,), math.nan).numpy(), torch.tensor([math.nan]).mul(2).item()


@look_alike
def only_an_inf():
    return torch.tensor([100.0]).exp().item()


@look_alike
def only_the_finite_part():
    values = spoiled()
    return values[1].item(), values[1:].numpy(), values[1:].tolist()


@look_alike
def pickled_for_another_process():
    return pickle.dumps(spoiled())


@look_alike
def inside_ignore():
    with torchblame.ignore():
        return spoiled().sum().item(), spoiled().numpy()


@look_alike
def norm_of_scaled_gradients():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**127)
    optimizer = adam(model)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(1e3 * fit(model)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("program", [item, numpy, tolist, saved])
def test_it_is_found_when_ops_are_not_scanned(program):
    pass_scanned_steps()
    assert_found(program, scan="at_backward")


def test_a_loss_that_has_its_alarm_gets_no_finding():
    def program():
        loss = (mlp()(batch()[0]) - 9).sqrt().mean()
        loss.item()
        loss.backward()

    alarms = []
    assert findings_of(program, on_anomaly=alarms.append) == [] and len(alarms) == 1


def test_a_long_run_hears_of_it_before_its_end():
    model, found = mlp(), []
    with torchblame.detect_anomaly(on_finding=found.append):
        spoiled().sum().item()
        train(adam(model), lambda: fit(model), 15)
        assert found == []
        train(adam(model), lambda: fit(model), 1)
        assert len(found) == 1


@look_alike
def masked_out_in_numpy():
    has_samples = np.array([0, 4]) > 0
    return spoiled().numpy()[has_samples].mean()


@pytest.mark.parametrize("program", programs.faulty)
def test_the_line_is_named(program):
    assert_found(program)


@pytest.mark.parametrize("program", programs.healthy)
def test_a_look_alike_is_left_alone(program):
    assert_quiet(program)
