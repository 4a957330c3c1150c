"""Checks and predicates, which do not wait."""

import ctypes
import os
import threading
import warnings

import pytest
import torch

import torchblame
from support import mark_at, related_marks, report_of
from support.gpu import flags, is_busy, keep_busy, needs_stub, stub
from torchblame import CheckError, check, flush

below = torchblame.predicate(
    "template <class T> bool below(T x, T y, T slack) { return x < y + slack; }", slack=0.0
)


def warm():
    good = flags(1, 1)
    check(good), flush()
    return good, flags(1, 0)


def failures():
    """The reports of all pending failures."""
    found = []
    while True:
        try:
            flush()
            return found
        except CheckError as error:
            found.append(report_of(error))


def test_a_check_does_not_wait_and_gives_a_whole_report():
    warm()
    with torchblame.detect_anomaly():
        scores = torch.arange(60000.0).view(200, 300).cuda().requires_grad_() * 1  # <- forward
        condition = (scores < 59000).t()
        keep_busy()
        check(condition, "100% {fine}")  # <- blame
        assert is_busy()
        (report,) = failures()
    assert report["message"] == "a check failed: 100% {fine}"
    assert report["blame"]["label"] == "1000 of 60000 elements fail, the first at [0, 197]"
    assert (mark_at(report["blame"]), related_marks(report)) == ("blame", {"forward"})
    assert flags(1).cpu().all()


def test_checks_run_in_stream_order():
    good, bad = warm()
    good.fill_(True), keep_busy()  # A kernel's first launch may wait.
    check(good, "before the write"), good.fill_(False)
    check(bad, "before the repair"), bad.fill_(True)
    assert is_busy()
    assert [report["message"] for report in failures()] == ["a check failed: before the repair"]


def test_a_later_call_raises_without_a_flush():
    good, bad = warm()
    keep_busy(), check(bad), torch.cuda.synchronize()
    with pytest.raises(CheckError):
        check(good)
    assert failures() == []


def test_each_stream_has_its_own_checks():
    _, bad = warm()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        keep_busy(), check(bad, "beside")
    assert not side.query()
    assert [report["message"] for report in failures()] == ["a check failed: beside"]


@needs_stub
def test_each_device_has_its_own_checks():
    warm()
    check(flags(0, device="cuda:1"), "on the second")
    (report,) = failures()
    assert report["evidence"]["device"]["name"] == "cuda:1"


def test_overflow_is_counted_and_drops_no_error():
    good, bad = warm()
    keep_busy()
    for _ in range(100):
        check(bad, on_fail="warn")
    check(bad, "the one that raises")
    for _ in range(300):
        check(good)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (report,) = failures()
    assert "the one that raises" in report["message"]
    assert len(caught) == 65 and "the last of 36 failures" in str(caught[-1].message)


def test_predicates_broadcast_and_do_not_wait():
    x, y = torch.arange(6).view(2, 3).half().cuda().t(), torch.tensor([9, 4]).cuda()
    below(x, y, slack=2)
    flush(), keep_busy()
    below(x, y)
    assert is_busy()
    (report,) = failures()
    assert report["blame"]["label"] == "2 of 6 elements fail, the first at [1, 1]"
    assert report["facts"] == ["there: x = 4, y = 4, slack = 0"]
    with pytest.raises(ValueError, match="one device"):
        below(x, y.cpu())


def test_a_number_that_looks_like_an_address_reaches_the_kernel_as_it_is():
    x = torch.zeros(1, dtype=torch.int64, device="cuda")
    x.fill_(x.data_ptr())
    equals = torchblame.predicate(
        "template <class T> bool equals(T x, T wanted) { return x == wanted; }", wanted=0
    )
    equals(x, wanted=x.data_ptr())
    assert not failures()
    equals(x, wanted=x.data_ptr() + 1)
    assert len(failures()) == 1


def test_a_graph_replays_its_checks():
    good, _ = warm()
    values, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        check(good)  # <- blame
        torchblame.check_finite(values)
        with pytest.raises(RuntimeError, match="run the step once before capturing"):
            below(values, values)
    graph.replay()
    assert failures() == []
    good.fill_(False), graph.replay(), graph.replay()
    found = [(mark_at(each["blame"]), "time of capture" in each["notes"][0]) for each in failures()]
    assert found == [("blame", True)] * 2
    good.fill_(True), values.fill_(torch.inf), graph.replay()
    assert [report["message"] for report in failures()] == ["a check failed: the tensor is finite"]


def test_a_forked_child_leaves_driver_and_mailbox_alone():
    _, bad = warm()
    keep_busy(), check(bad)
    if os.fork() == 0:
        check(torch.tensor(True)), flush()
        os._exit(0)
    assert os.wait()[1] == 0
    assert len(failures()) == 1


@needs_stub
def test_a_hung_card_is_waited_for_once_and_again_when_it_has_come_back(capfd):
    _, bad = warm()
    has_come_back = threading.Event()
    hang = ctypes.CFUNCTYPE(None, ctypes.c_long)(lambda _: has_come_back.wait())
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    stub.library.stub_enqueue(stream, hang, ctypes.c_long(0), None, ctypes.c_long(0))
    check(bad)
    wait_briefly = torchblame._C.wait_briefly
    assert not wait_briefly() and not wait_briefly()
    assert capfd.readouterr().err.count("the GPU is still busy") == 1
    has_come_back.set()
    assert len(failures()) == 1
    for _ in range(200):
        check(bad)
        while not wait_briefly():  # The thread of the first wait may not have ended yet.
            assert not capfd.readouterr().err
        assert not is_busy() and len(failures()) == 1


@needs_stub
@pytest.mark.parametrize(("setting", "value"), [("no_host_register", 1), ("capability", 99)])
def test_an_unusual_card(setting, value):
    stub.configure(setting, value)
    os.environ["TORCHBLAME_CACHE_DIR"] += setting
    _, bad = warm()
    check(bad)
    assert is_busy() and len(failures()) == 1


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16", "float8_e5m2"])
def test_the_scan_finds_each_kind_wherever_it_lies(dtype):
    clean = torch.full((9000,), torch.finfo(getattr(torch, dtype)).max, dtype=torch.float64)
    for value, says in ((torch.nan, "NaN"), (torch.inf, r"\+inf"), (-torch.inf, "-inf")):
        for position in (1, 20, 8200, 8998):
            values = clean.clone()
            values[position] = value
            values = values.to(getattr(torch, dtype)).cuda()
            for beside in (
                values[:position],
                values[position + 1 :],
                values[1 - position % 2 :: 2],
            ):
                torchblame.check_finite(beside)
            for around in (values[1:-1], values[position % 2 :: 2]):
                with pytest.raises(torchblame.AnomalyError, match=f"tensor is {says},"):
                    torchblame.check_finite(around)


def test_compiling_our_kernels_leaves_the_handlers_of_signals_as_they_were(monkeypatch, tmp_path):
    def actions():
        buffers = [ctypes.create_string_buffer(152) for _ in range(32)]
        for number, buffer in enumerate(buffers):
            ctypes.CDLL(None).sigaction(number, None, buffer)
        # These are the handler and its flags, without the one that libc adds for itself.
        return [
            (each[:8], int.from_bytes(each[136:140], "little") & ~(1 << 26)) for each in buffers
        ]

    monkeypatch.setenv("TORCHBLAME_CACHE_DIR", str(tmp_path))
    condition, before = flags(True), actions()
    torchblame.check(condition)
    assert any(tmp_path.iterdir()) and actions() == before
