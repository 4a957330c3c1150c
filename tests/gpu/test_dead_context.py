"""What is still known after a kernel has killed the context."""

import re
import signal
import warnings

import pytest
import torch
import torch.nn.functional as F

import torchblame
from support import failure_of, mark_at, pass_scanned_steps, related_marks, report_of
from support.gpu import flags, in_process, is_busy, keep_busy, needs_stub, stub
from torchblame import AnomalyError, CheckError, check, flush


def warm():
    good = flags(1, 1)
    check(good), flush()
    return good, flags(1, 0)


def test_a_trap_leaves_its_record_even_after_a_flood():
    _, bad = warm()
    keep_busy()
    for _ in range(70):
        check(bad, on_fail="warn")
    check(bad, "first", on_fail="trap")  # <- blame
    check(bad, "second", on_fail="trap")
    with pytest.warns(torchblame.AnomalyWarning), pytest.raises(CheckError) as caught:
        flush()
    report = report_of(caught.value)
    assert mark_at(report["blame"]) == "blame" and "must restart" in report["notes"][-1]
    flush()


def test_torchs_error_after_a_trap_gains_its_report_and_the_work_behind_has_not_run():
    good, bad = warm()

    def program():
        keep_busy()
        check(bad, on_fail="trap")  # <- blame
        check(bad, "behind")
        good.cpu()

    report = failure_of(program, raises=RuntimeError)
    assert (report["kind"], mark_at(report["blame"])) == ("check", "blame")
    flush()


def test_a_fault_that_leaves_no_record_blames_no_line():
    good, bad = warm()
    with pytest.raises(RuntimeError, match="assert") as caught, torchblame.step(batch=[good]):
        torch._assert_async(bad[1]), good.cpu()
    report = report_of(caught.value)
    assert (report["kind"], report["blame"]["line"]) == ("device_fault", None)
    note = caught.value.__notes__[0]
    assert all(words in note for words in ("must restart", "may be innocent", "bool[2] cuda:0"))


def test_a_flush_does_not_pass_checks_that_never_ran():
    good, bad = warm()
    torch._assert_async(good[1])  # A kernel's first launch may wait.
    keep_busy(), torch._assert_async(bad[1]), check(good)
    assert is_busy()
    with pytest.raises(AnomalyError, match="launched earlier has failed"):
        flush()
    flush()


BAD_INDICES = {
    "embedding": (lambda x, i: F.embedding(i, x), "indices[2] is 5, but the embedding has 3 rows"),
    "index": (lambda x, i: x[:, i], "index[2] is 5, but dimension 1 of [3, 4] has size 4"),
    "host_index": (lambda x, i: x[:, i.cpu()], "index[2] is 5, but dimension 1 of [3, 4]"),
    "index_select": (lambda x, i: x.index_select(0, i), "index[2] is 5"),
    "gather": (lambda x, i: x.gather(1, i[:, None]), "index[2, 0] is 5"),
    "scatter": (lambda x, i: x.scatter(1, i[None], 2.0), "index[0, 2] is 5"),
    "expanded": (lambda x, i: x.gather(0, i[:, None].expand(3, 4)), "index[2, 0] is 5"),
    "nll_loss": (lambda x, i: F.nll_loss(x, i), "target[2] is 5, but the input has 4 classes"),
}


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_is_named_with_its_line(name):
    call, label = BAD_INDICES[name]

    def program():
        x, index = torch.ones(3, 4, device="cuda"), torch.tensor([0, 1, 5], device="cuda")
        call(x, index)
        x.cpu()

    pass_scanned_steps()
    report = failure_of(program, raises=RuntimeError)
    assert (report["kind"], report["blame"]["line"]) == (
        "device_fault",
        call.__code__.co_firstlineno,
    )
    assert label in report["blame"]["label"]


def test_the_indices_that_the_cpu_allows_pass():
    x, ends = torch.ones(3, 4, device="cuda"), torch.tensor([0, -1], device="cuda")
    with torchblame.detect_anomaly():
        picked = x[ends].sum() + x.take(ends).sum() + x.index_fill(0, ends, 0).sum()
        loss = F.nll_loss(x[:2], ends, ignore_index=-1)
    assert (picked.item(), loss.item()) == (14, -1)


def test_a_bad_index_that_did_no_harm_is_forgotten():
    def program():
        x, index = torch.ones(3, 4, device="cuda"), torch.tensor([[5]], device="cuda")
        with pytest.raises((IndexError, RuntimeError), match="vector"):
            x.index_select(0, index.expand(2, 2))
        x.exp(), flush()
        raise RuntimeError("Triton Error [CUDA]: out of memory")  # <- blame

    report = failure_of(program, raises=RuntimeError)
    assert (report["kind"], mark_at(report["blame"])) == ("exception", "blame")


REJECTING = {
    "loss": lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),  # <- also
    "sample": lambda p: p.multinomial(1),  # <- also
}


@pytest.mark.parametrize("scan", ["every_op", "at_backward"])
@pytest.mark.parametrize("reject", REJECTING)
def test_a_nan_that_trips_an_assert_keeps_its_birth(scan, reject):
    def program():
        w = torch.tensor([0.5, -0.25], device="cuda", requires_grad=True)
        roots = w.sqrt()  # <- blame
        p = roots / 2
        REJECTING[reject](p)
        w.cpu()

    pass_scanned_steps()
    report = failure_of(program, raises=RuntimeError, scan=scan)
    assert (report["kind"], mark_at(report["blame"])) == ("device_fault", "blame")
    assert "also" in related_marks(report) and "must restart" in report["notes"][-1]
    assert "rejected a NaN from the square root of a negative number" in report["message"]


def test_a_call_that_is_refused_is_no_dead_context():
    def program():
        torch.ones(3).to("cuda:99")  # <- blame

    good, bad = warm()
    report = failure_of(program, raises=RuntimeError)
    assert (report["kind"], mark_at(report["blame"])) == ("exception", "blame")
    check(good), flush()
    with pytest.raises(CheckError, match="usable"):
        check(bad), flush()


@needs_stub
def test_a_bad_launch_is_no_dead_context():
    def program():
        stub.configure("next_launch", 9)
        torch.cuda._sleep(1)  # <- blame

    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="invalid config") as caught, torchblame.detect_anomaly():
        program()
    report = report_of(caught.value)
    assert (report["kind"], mark_at(report["blame"])) == ("exception", "blame")
    assert x.sum().item() == 3


@needs_stub
def test_a_trap_is_reported_once_even_if_the_work_behind_it_runs():
    warnings.simplefilter("ignore")
    stub.configure("work_runs_after_fault")
    _, bad = warm()
    check(bad, "first", on_fail="trap"), check(bad, "second", on_fail="trap")
    with pytest.raises(CheckError, match="first"):
        flush()
    flush()


def test_a_pending_failure_fails_the_process_at_exit():
    done = in_process("bad = flags(1, 0); keep_busy(); torchblame.check(bad, 'never flushed')")
    assert done.returncode == 1 and "CheckError: a check failed: never flushed" in done.stderr


def test_a_trap_is_shown_when_the_process_aborts():
    done = in_process("""
        import ctypes
        torchblame.check(flags(1, 0), "before the abort", on_fail="trap")
        try:
            torch.cuda.synchronize()
        finally:
            ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev()
    """)
    assert done.returncode == -signal.SIGABRT
    assert re.search(r'"before the abort" failed on cuda:0: .*\n  .*stdin:\d+', done.stderr)
