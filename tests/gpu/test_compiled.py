"""The line inside compiled code is found at the verdict, at no cost to a healthy step."""

import pytest
import torch
from torch import nn

import torchblame
from support import mark_at, pass_scanned_steps, text_of
from support.compiled import FAULTS, Dropped, Logarithm, Root, alarm_of, aot_eager, by_blocks
from support.gpu import needs_card, needs_stub, stub

pytestmark = pytest.mark.filterwarnings("ignore")


def blamed(build, bad, prepare=aot_eager, scan="at_backward"):
    pass_scanned_steps()
    report = alarm_of(build, bad, prepare, "cuda", scan=scan)
    assert report["evidence"]["harm"]["weights"]["damaged"] == 0
    return mark_at(report["blame"]), report["blame"]["module"], text_of(report)


@pytest.mark.parametrize(
    "build", [each for each in FAULTS if each.__name__ not in ("Chosen", "Autocast")]
)
def test_a_fault_has_its_line(build):
    mark, _, text = blamed(build, FAULTS[build])
    assert mark == "blame" and "cuda:0" in text, text


def test_the_inputs_of_a_block_are_computed_again():
    class Shift(nn.Module):
        def forward(self, x):
            return x * 2

    mark, module, text = blamed(lambda: nn.Sequential(Shift(), Shift(), Root()), 0.0, by_blocks)
    assert (mark, module) == ("blame", "2"), text


@needs_card
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("build", [Logarithm, Root, Dropped])
def test_inductor(build, mode):
    mark, _, text = blamed(build, FAULTS[build], lambda model: torch.compile(model, mode=mode))
    assert mark == "blame", text


@needs_stub
def test_a_healthy_step_has_no_launch_and_no_wait_for_it():
    def counts(prepare, scope):
        def step():
            model(batch).sum().backward()
            optimizer.step(), optimizer.zero_grad()

        bare = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.1)).cuda()
        model, optimizer = prepare(bare), torch.optim.SGD(bare.parameters())
        with scope:
            step(), step(), step()
            return stub.counts_of(step)

    batch = torch.rand(3, 4).cuda()
    watched = counts(aot_eager, torchblame.detect_anomaly())
    assert watched["torch_launches"] == counts(aot_eager, torch.enable_grad())["torch_launches"]
    eager = counts(lambda model: model, torchblame.detect_anomaly())
    assert watched["our_launches"] <= eager["our_launches"] and watched["our_waits"] == 1
