"""Captures and replays of CUDA graphs."""

import contextlib
import threading

import pytest
import torch
from torch import nn

import torchblame
from support import alarms_of, failure_of, related_marks
from torchblame import AnomalyError


@contextlib.contextmanager
def beside():
    """torch asks for the warm-up to run on a side stream."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


def captured_step(steps_inside):
    model, batch = nn.Linear(2, 2).cuda(), torch.ones(2, 2).cuda()
    optimizer, graph = torch.optim.SGD(model.parameters()), torch.cuda.CUDAGraph()
    with beside():
        model(batch.log()).sum().backward(), optimizer.step(), optimizer.zero_grad()
    with torch.cuda.graph(graph):
        model(batch.log()).sum().backward()  # <- backward
        if steps_inside:
            optimizer.step()
    return graph, batch, optimizer


def test_nothing_waits_during_a_capture():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torchblame.detect_anomaly():
        x.exp()
        with torch.cuda.graph(graph), torchblame.detect_anomaly():
            doubled = x * 2
            torchblame.flush()
        graph.replay()
    assert doubled.tolist() == [2] * 8


@pytest.mark.parametrize("max_skips", [0, "auto"])
def test_a_step_inside_a_graph_is_checked(max_skips):
    def program():
        graph, batch, optimizer = captured_step(steps_inside=True)
        graph.replay(), torchblame.flush()
        batch.neg_(), graph.replay(), torch.cuda.synchronize()
        reached.append(optimizer)
        graph.replay()
        reached.clear()

    reached = []
    report = failure_of(program, raises=AnomalyError, max_skips=max_skips)
    assert reached and report["message"] == "the loss is NaN, from the replay of a CUDA graph"
    assert report["blame"]["line"] is None and related_marks(report) == {"backward"}
    assert report["evidence"]["harm"]["weights"]["damaged"] > 0


def test_what_a_graph_has_left_in_the_gradients_does_not_reach_the_weights():
    def program():
        graph, batch, optimizer = captured_step(steps_inside=False)
        weights.extend(optimizer.param_groups[0]["params"])
        batch.neg_(), graph.replay(), optimizer.step()

    weights = []
    report = failure_of(program, raises=AnomalyError, max_skips="auto")
    assert "CUDA graph" in report["message"] and all(each.isfinite().all() for each in weights)


def test_the_warm_up_of_make_graphed_callables_is_no_harm():
    def program():
        model, x = nn.Linear(128, 128, bias=False).cuda(), torch.ones(1, 128).cuda()
        # This is what the uninitialised gradients of the warm-up can come to.
        garbage = model.weight.register_hook(lambda gradient: gradient * torch.nan)
        torch.cuda.make_graphed_callables(model, (x,))
        garbage.remove()

    assert alarms_of(program) == []


def test_a_failure_on_another_thread_does_not_spoil_a_capture():
    def fail():
        try:
            {}["key"]
        except KeyError:
            torch._utils.ExceptionWrapper()  # The thread that pins memory makes these.

    x, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torchblame.detect_anomaly():
        x * 2
        with torch.cuda.graph(graph):
            doubled = x * 2
            thread = threading.Thread(target=fail)
            thread.start(), thread.join()
        graph.replay()
    assert doubled.tolist() == [2, 2]
