"""What the report on memory must leave as it is."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torchblame
from support import failure_of, python, report_of, run_watched, text_of, write_script
from torchblame._extension import C
from torchblame._runtime import out_of_memory

LIMIT = """
    import resource, torch, torchblame

    def limit(megabytes):
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + megabytes * 2**20,) * 2)
"""


def ask_too_much():
    torch.empty(2**50)


def test_the_error_keeps_its_type_and_its_text():
    with pytest.raises(RuntimeError) as unwatched:
        ask_too_much()
    with pytest.raises(RuntimeError) as watched, torchblame.step():
        ask_too_much()
    assert (watched.type, watched.value.args) == (unwatched.type, unwatched.value.args)
    assert "one result would take 4 PiB" in watched.value.__notes__[0]


@pytest.mark.parametrize("fails_in_backward", [False, True])
def test_all_is_freed_with_the_error_and_without_a_collection(fails_in_backward):
    def attempt():
        hidden = model(torch.ones(4)).exp()
        pile = [hidden * number for number in range(10)]
        watched.extend(weakref.ref(each.untyped_storage()) for each in (hidden, *pile))
        hidden[:1].expand(2**50)[3].backward() if fails_in_backward else ask_too_much()

    model, watched, outer = nn.Linear(4, 4), [], torch.ones(3)
    gc.disable()
    try:
        with torchblame.detect_anomaly():
            try:
                torchblame.step()(attempt)()
            except RuntimeError as error:
                assert report_of(error)["kind"] == "out_of_memory"
            watched.append(weakref.ref(outer))
            del outer
            assert [each() for each in watched] == [None] * 12 and not gc.isenabled()
    finally:
        gc.enable()


def test_it_runs_no_op_and_none_of_the_programs_code():
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            calls.append(op)
            return op(*args, **kwargs or {})

    def tell(*_):
        calls.append("the program's own")
        return 0

    hooks = dict.fromkeys(("__getattribute__", "__iter__", "__len__", "__repr__", "__eq__"), tell)
    pile = type("Touchy", (list,), hooks)()
    owner = type("Owner", (), {**hooks, "__hash__": tell})()
    object.__setattr__(owner, "pile", {type("Key", (), {**hooks, "__hash__": tell})(): pile})
    weight = torch.ones(2**20, requires_grad=True)
    with pytest.raises(MemoryError) as caught, Spy(), torchblame.detect_anomaly():
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, tell):
            list.extend(pile, [(weight * weight).exp() for _ in range(40)])
        del pile
        calls.clear()
        raise MemoryError
    assert calls == [] and "owner.pile[...] holds 40" in report_of(caught.value)["message"]


def test_a_failure_of_the_analysis_leaves_the_error_alone(monkeypatch, own_errors):
    monkeypatch.setattr(C, "report_out_of_memory", lambda *_: bytes(2**60))
    with pytest.raises(RuntimeError, match="allocate") as caught, torchblame.detect_anomaly():
        ask_too_much()
    assert torchblame.report_of(caught.value) is None and caught.value.__context__ is None
    assert ["MemoryError" in line for line in own_errors()] == [True]


def test_a_search_that_takes_too_long_is_cut_off_and_says_so(monkeypatch):
    monkeypatch.setattr(out_of_memory, "SECONDS", 0.0)
    assert "was cut off after 0 s" in text_of(failure_of(ask_too_much))


def test_it_works_when_not_even_a_small_object_fits(tmp_path):
    source = """
    kept, crumbs = [], None
    limit(150)
    for _ in range(12):
        kept.append(torch.ones(2**21))
    while True:
        crumbs = (crumbs, 1)
    """
    done, report = run_watched(write_script(tmp_path, LIMIT + source))
    assert done.returncode == 1 and "kept holds 12 tensors, 96 MiB" in done.stderr
    assert report["blame"]["source"].strip() == "kept.append(torch.ones(2**21))"


def test_accelerate_finds_the_batch_that_it_finds_unwatched(tmp_path):
    source = """
    import sys, contextlib
    from accelerate.utils import find_executable_batch_size

    model = torch.nn.Sequential(torch.nn.Linear(4, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1))

    def attempt(size):
        model(torch.ones(size, 4)).sum().backward()
        return size

    with torchblame.detect_anomaly() if sys.argv[1] == "watched" else contextlib.nullcontext():
        attempt(64)
        watched = torchblame.step(model)(attempt) if sys.argv[1] == "watched" else attempt
        limit(283)  # It lies midway between what two of the sizes need, so no stray page decides.
        print(find_executable_batch_size(watched, 2**17)())
    """
    script = write_script(tmp_path, LIMIT + source)
    watched, unwatched = (python(script, mode) for mode in ("watched", "unwatched"))
    assert watched.stdout == unwatched.stdout and int(watched.stdout) < 2**16, watched.stderr
