"""Who is named when memory has run out. An impossible request stands for the one that failed."""

import collections
import copy
import dataclasses
import functools
import gc
import importlib
import queue
import threading

import pytest
import torch
from torch import nn

from support import failure_of, mark_at, marks_of, run_watched, text_of, write_script

ENTRIES = 24
MIB = 2**20


def block():
    return torch.empty(8 * MIB, dtype=torch.uint8).zero_()  # <- block


def rows():
    return torch.ones(8192, 4)


def wide():
    return nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 4))


def run_out():
    raise MemoryError  # <- request


PROGRAMS = []


def blames(*words, cause="container", line="blame"):
    def add(program):
        PROGRAMS.append(pytest.param(program, cause, line, words, id=program.__name__))

    return add


@blames("losses holds 24 tensors and their graphs", ".item()")
def losses_that_saw_no_backward():
    model, losses = wide(), []
    for _ in range(ENTRIES):
        loss = model(rows()).mean()
        losses.append(loss)  # <- blame
    run_out()


@blames("history['kept'] holds")
def one_key_among_several():
    history = collections.defaultdict(list)
    for _ in range(ENTRIES):
        history["small"].append(torch.ones(1))
        history["kept"].append(block())  # <- blame
    run_out()


@blames("by_name holds 48 tensors")
def dictionary_of_pairs():
    by_name = {}
    for number in range(ENTRIES):
        by_name[f"sample {number}"] = {"features": block(), "label": torch.ones(1)}  # <- blame
    run_out()


@blames("show only 96 bytes of the 192 MiB", "clone()")
def small_views():
    heads = ()
    for _ in range(ENTRIES):
        heads += (block()[:4],)  # <- blame
    run_out()


@blames("arrays holds 24 arrays, 192 MiB")
def arrays_over_tensors():
    arrays = [block().numpy() for _ in range(ENTRIES)]  # <- blame
    run_out()
    return arrays


@blames("kept holds", "its tensors are made here")
def two_lines_fill_it():
    kept = []
    for _ in range(ENTRIES):
        small = torch.ones(3).exp()
        large = torch.empty(8 * MIB, dtype=torch.uint8).zero_()
        kept.append(small)
        kept.append(large)  # <- blame
        kept.append(small + 1)
    run_out()


@blames("kept holds")
def two_lines_store_graphs():
    model, kept = wide(), []
    for _ in range(ENTRIES):
        loss = model(rows()).mean()
        error = model(rows()).abs().mean()
        loss.backward()
        kept.append(loss)
        kept.append(error)  # <- blame
    run_out()


@blames("kept holds")
def filled_under_another_name():
    def note(where, what):
        where.append(what)  # <- blame

    kept = []
    for _ in range(ENTRIES):
        note(kept, block())
    run_out()


def make_hook():
    seen = []

    def hook(*_):
        seen.append(block())  # <- blame

    return hook


@blames("seen holds")
def closure_of_a_hook():
    model = nn.Identity()
    model.register_forward_hook(make_hook())
    for _ in range(ENTRIES):
        model(None)
    run_out()


def cached(maxsize):
    @functools.lru_cache(maxsize)  # <- blame
    def mask_for(length):
        return block()

    for length in range(ENTRIES):
        mask_for(length)
    run_out()


@blames("the cache of mask_for holds 24", "maxsize")
def unbounded_cache():
    cached(None)


@blames("the cache of mask_for holds 24")
def bounded_cache():
    cached(128)


@blames("failures holds 24 tensors")
def stored_exceptions():
    def attempt():
        scratch = block()
        raise ValueError(scratch.shape)

    failures = []
    for _ in range(ENTRIES):
        try:
            attempt()
        except ValueError as error:
            failures.append(error)  # <- blame
    run_out()


@dataclasses.dataclass(slots=True)
class Meter:
    values: collections.deque

    def update(self):
        self.values.append(block())  # <- blame


@blames("model.head.meter.values holds")
def attribute_in_a_slot_of_a_submodule():
    model = nn.ModuleDict({"head": nn.Identity()})
    model.head.meter = Meter(collections.deque())
    for _ in range(ENTRIES):
        model.head.meter.update()
    run_out()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.past = []

    def forward(self, x):
        self.past.append(block())  # <- blame


@blames(".past, with 7 like it, holds 24 tensors")
def one_list_in_each_layer():
    model = nn.Sequential(*(Remembering() for _ in range(8)))
    for _ in range(3):
        model(None)
    run_out()


@blames("snapshots holds 48 tensors")
def copies_of_the_model():
    model, snapshots = nn.Linear(2048, 1024), []
    for _ in range(ENTRIES):
        snapshots.append(copy.deepcopy(model))  # <- blame
    run_out()


@blames("total holds a graph that has used one weight 24 times", cause="chain")
def running_total():
    model, total = wide(), 0
    for _ in range(ENTRIES):
        error = model(rows()).mean()
        total = total + error  # <- blame
    run_out()


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = wide()

    def forward(self, state):
        return self.inner(state).tanh()


@blames("state holds a graph", "detach()", cause="chain")
def state_that_is_never_detached():
    cell, state = Cell(), rows()
    for _ in range(ENTRIES):
        state = cell(state)  # <- blame
        reading = state.sum(1)
    run_out()
    return reading


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 256), nn.Linear(256, 4)

    def forward(self, x):
        hidden = self.up(x).tanh()  # <- blame
        return x + self.down(hidden)


@blames("the graph has saved", "of module 0 and 23 other modules", cause="activations")
def deep_model_whose_outputs_are_all_kept():
    model, states = nn.Sequential(*(Layer() for _ in range(ENTRIES))), [rows()]
    for layer in model:
        states.append(layer(states[-1]))
    run_out()


@blames("one result would take 4 PiB", cause="giant_request")
def one_giant():
    torch.ones(1, 1).expand(2**25, 1) - torch.ones(1, 1).expand(1, 2**25)  # <- blame


@blames("table holds one tensor of shape [192, 1048576]", cause="giant_tensor")
def one_large_tensor():
    table = torch.ones(192, 1, dtype=torch.uint8).repeat(1, MIB)  # <- blame
    run_out()
    return table


@blames("parameters", "gradients", "optimizer state", cause="model", line="request")
def weights_and_their_state():
    model = nn.Linear(4096, 8192)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4096)).sum().backward()
    optimizer.step()
    run_out()


@blames("no holder was found", "not accounted for", cause="unknown", line="request")
def nothing_large():
    small = [torch.ones(3) for _ in range(ENTRIES)]
    run_out()
    return small


@pytest.fixture(autouse=True)
def without_earlier_tests():
    gc.collect()


@pytest.mark.parametrize(("program", "cause", "line", "words"), PROGRAMS)
def test_the_holder_and_its_line(program, cause, line, words):
    report = failure_of(program)
    text = text_of(report)
    assert (report["kind"], report["evidence"]["memory"]["cause"]) == ("out_of_memory", cause), text
    assert mark_at(report["blame"]) == line, text
    assert [word for word in words if word not in text] == [], text
    if cause in ("container", "chain", "activations", "giant_tensor"):
        assert marks_of(report, "request") == ["request"]


def test_a_global_of_another_module(tmp_path, monkeypatch):
    source = "PREVIEWS = []\ndef preview(image):\n    PREVIEWS.append(image)  # <- blame\n"
    write_script(tmp_path, source, "gallery.py")
    monkeypatch.syspath_prepend(tmp_path)

    def program():
        for _ in range(ENTRIES):
            importlib.import_module("gallery").preview(block())
        run_out()

    report = failure_of(program)
    importlib.import_module("gallery").PREVIEWS.clear()
    assert "gallery.PREVIEWS holds" in report["message"] and mark_at(report["blame"]) == "blame"


def test_in_backward_the_forward_line_of_the_node_is_blamed():
    def program():
        huge = torch.ones(1, requires_grad=True).expand(2**50)
        huge[3].backward()  # <- blame

    report = failure_of(program)
    assert (report["kind"], report["blame"]["phase"]) == ("out_of_memory", "backward")
    assert mark_at(report["blame"]) == "blame"


def memory_of_own_process(folder, source):
    """The counts cover a whole process, and this one may hold tensors of other tests."""
    _, report = run_watched(write_script(folder, source))
    return report["evidence"]["memory"]


def test_a_leaf_that_is_being_optimised_is_no_activation(tmp_path):
    source = """
        import torch

        def program():
            volume = torch.ones(16 * 2**20, requires_grad=True)
            loss = volume.sin().sum()
            raise MemoryError

        program()
    """
    memory = memory_of_own_process(tmp_path, source)
    assert (memory["holders"][0]["name"], memory["activations"]) == ("volume", 0)


def test_each_storage_is_counted_once(tmp_path):
    source = """
        import torch

        def program():
            model = torch.nn.Linear(1024, 1024, bias=False)
            aliases = [model.weight.detach()[:number] for number in range(1, 10)]
            first = [torch.zeros(8 * 2**20, dtype=torch.uint8) for _ in range(8)]
            second = [each.numpy() for each in first] + first
            raise MemoryError

        program()
    """
    memory = memory_of_own_process(tmp_path, source)
    large = [(each["kind"], each["bytes"]) for each in memory["holders"] if each["bytes"] > MIB]
    assert large == [("container", 64 * MIB), ("parameters", 4 * MIB)]


def test_a_variable_of_another_thread():
    def prefetch():
        backlog = queue.Queue()
        for _ in range(ENTRIES):
            backlog.put(block())  # <- blame
        meeting.wait(), meeting.wait()

    meeting, thread = threading.Barrier(2), threading.Thread(target=prefetch)
    report = failure_of(lambda: (thread.start(), meeting.wait(), run_out()))
    meeting.wait(), thread.join()
    assert "backlog.queue holds" in report["message"] and mark_at(report["blame"]) == "blame"
