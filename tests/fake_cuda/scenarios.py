"""The product's CUDA path on the test-only driver. Each scenario gets a process of its own."""

import harness  # isort: skip

import os
import sys
import threading
import time
import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import configure, drain, driver, first_byte, hold, launches, release, use_stream, waits

import torchblame
from support import failure_of, mark_at, related_marks, report_of
from support.faults import FAULTS, HEALTHY
from torchblame import AnomalyError, CheckError, Report, check, flush

below = torchblame.predicate(
    "template <class T> bool below(T x, T y, T slack) { return x < y + slack; }", slack=0.0
)
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function


def flags(*values, device="cuda"):
    return torch.tensor(values, dtype=torch.bool).to(device)


def warm():
    good = flags(1, 1)
    check(good)
    flush()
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


@scenario
def one_kernel_no_wait_and_a_whole_report():
    warm()
    with torchblame.detect_anomaly():
        scores = torch.arange(60000.0).view(200, 300).to("cuda").requires_grad_() * 1  # <- forward
        condition = (scores < 59000).t()
        drain(0), hold()
        before = waits(), launches()
        check(condition, "100% {fine}")  # <- blame
        assert (waits(), launches()) == (before[0], before[1] + 1)
        release()
        (report,) = failures()
    assert report["message"] == "a check failed: 100% {fine}"
    assert report["blame"]["label"] == "1000 of 60000 elements fail, the first at [0, 197]"
    assert (mark_at(report["blame"]), related_marks(report)) == ("blame", {"forward"})
    assert flags(1).cpu().all()


@scenario
def checks_run_in_stream_order():
    good, bad = warm()
    hold()
    check(good, "before the write"), good.fill_(False)
    check(bad, "before the repair"), bad.fill_(True)
    release()
    assert [report["message"] for report in failures()] == ["a check failed: before the repair"]


@scenario
def a_later_call_raises_without_a_flush():
    good, bad = warm()
    hold(), check(bad), release(), drain(0)
    with pytest.raises(CheckError):
        check(good)
    assert failures() == []


@scenario
def each_stream_and_device_has_its_own_checks():
    _, bad = warm()
    other = flags(0, device="cuda:1")
    check(~other)
    flush()
    hold(1), hold(0)
    use_stream(1), check(bad, "held"), use_stream(0), check(other, "free")
    release(0), drain(0)
    with pytest.raises(CheckError, match=r"(?s)free.*cuda:1"), torchblame.step():
        pass
    release(1)
    assert [report["message"] for report in failures()] == ["a check failed: held"]


@scenario
def overflow_is_counted_and_drops_no_error():
    good, bad = warm()
    hold()
    for _ in range(100):
        check(bad, on_fail="warn")
    check(bad, "the one that raises")
    for _ in range(1000):
        check(good)
    release(), drain(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (report,) = failures()
    assert "the one that raises" in report["message"]
    assert len(caught) == 65 and "the last of 36 failures" in str(caught[-1].message)


def trap(queued_work_runs):
    configure("work_runs_after_fault", queued_work_runs)
    good, bad = warm()
    hold()
    for _ in range(70):
        check(bad, on_fail="warn")
    check(bad, "first", on_fail="trap")  # <- blame
    check(bad, "second", on_fail="trap"), good.fill_(False)
    release(), drain(0)
    assert first_byte(good) == (not queued_work_runs)
    return good


@scenario
def a_trap_stops_queued_work_even_after_a_flood():
    trap(queued_work_runs=False)
    with pytest.warns(torchblame.AnomalyWarning):
        (report,) = failures()
    assert mark_at(report["blame"]) == "blame" and "must restart" in report["notes"][-1]


@scenario
def torchs_error_after_a_trap_gains_its_report():
    warnings.simplefilter("ignore")
    report = failure_of(trap(queued_work_runs=True).cpu, raises=RuntimeError)
    assert (report["kind"], mark_at(report["blame"])) == ("check", "blame")
    assert failures() == []


@scenario
def a_fault_that_leaves_no_record_blames_no_line():
    good, _ = warm()
    configure("fault_wipes_host_pages")
    driver.fake_cuda_kill(700)
    with (
        pytest.raises(RuntimeError, match="illegal memory") as caught,
        torchblame.step(batch=[good]),
    ):
        good.cpu()
    report = report_of(caught.value)
    assert (report["kind"], report["blame"]["line"]) == ("device_fault", None)
    assert all(
        words in caught.value.__notes__[0]
        for words in ("must restart", "may be innocent", "bool[2] cuda:0")
    )


def bad_index(call, label):
    def program():
        call(torch.ones(3, 4).to("cuda"), torch.tensor([0, 1, 5]).to("cuda"))
        torch.ones(1).to("cuda")  # <- innocent

    report = failure_of(program, raises=RuntimeError)
    assert (report["kind"], related_marks(report)) == ("device_fault", {"innocent"})
    assert (
        label in report["blame"]["label"]
        and report["blame"]["line"] == call.__code__.co_firstlineno
    )


for op, (call, label) in {
    "embedding": (lambda x, i: F.embedding(i, x), "indices[2] is 5, but the embedding has 3 rows"),
    "index": (lambda x, i: x[:, i], "index[2] is 5, but dimension 1 of [3, 4] has size 4"),
    "host_index": (lambda x, i: x[:, i.cpu()], "index[2] is 5, but dimension 1 of [3, 4]"),
    "index_select": (lambda x, i: x.index_select(0, i), "index[2] is 5"),
    "gather": (lambda x, i: x.gather(1, i[:, None]), "index[2, 0] is 5"),
    "scatter": (lambda x, i: x.scatter(1, i[None], 2.0), "index[0, 2] is 5"),
    "nll_loss": (lambda x, i: F.nll_loss(x, i), "target[2] is 5, but the input has 4 classes"),
}.items():
    SCENARIOS[f"bad_index_in_{op}"] = lambda call=call, label=label: bad_index(call, label)


@scenario
def a_flush_does_not_pass_checks_that_never_ran():
    good, _ = warm()
    hold(), check(good), driver.fake_cuda_kill(700), release()
    with pytest.raises(AnomalyError, match="launched earlier has failed"):
        flush()
    assert failures() == []


@scenario
def a_bad_index_that_did_no_harm_is_forgotten():
    def program():
        x, index = torch.ones(3, 4).to("cuda"), torch.tensor([[5]]).to("cuda")
        with pytest.raises(IndexError, match="vector"):
            x.index_select(0, index.expand(2, 2))
        x.exp(), flush()
        raise RuntimeError("Triton Error [CUDA]: out of memory")  # <- blame

    report = failure_of(program, raises=RuntimeError)
    assert (report["kind"], mark_at(report["blame"])) == ("exception", "blame")


@scenario
def nothing_waits_while_a_graph_is_captured():
    with torchblame.detect_anomaly():
        torch.ones(2).to("cuda").exp()
        drain(0), use_stream(1), driver.fake_cuda_begin_capture(1)
        before = waits()
        flush()
        assert waits() == before
        driver.fake_cuda_end_capture(1), use_stream(0)


@scenario
def what_a_replayed_graph_has_written_is_read_again():
    def program():
        static, w = torch.ones(2).to("cuda"), torch.ones(2).to("cuda").requires_grad_()
        drain(0), use_stream(1), driver.fake_cuda_begin_capture(1)
        static.fill_(torch.nan)
        graph = driver.fake_cuda_end_capture(1)
        use_stream(0)
        for _ in range(2):
            (static.tanh() * w).sum().backward()
            driver.fake_cuda_replay(graph, 0)

    assert "arrived from outside" in failure_of(program, raises=AnomalyError)["message"]


@scenario
def a_child_that_is_the_first_to_use_the_card_has_its_checks():
    flush()
    if os.fork() == 0:
        with pytest.raises(CheckError):
            check(flags(1, 0)), flush()
        os._exit(0)
    assert os.wait()[1] == 0


@scenario
def a_captured_check_fails_at_each_replay():
    good, _ = warm()
    values = torch.ones(2).to("cuda")
    drain(0), use_stream(1), driver.fake_cuda_begin_capture(1)
    check(good)  # <- blame
    torchblame.check_finite(values)
    with pytest.raises(RuntimeError, match="run the step once before capturing"):
        below(values, values)
    graph = driver.fake_cuda_end_capture(1)
    use_stream(0), driver.fake_cuda_replay(graph, 0)
    assert failures() == []
    good.fill_(False), driver.fake_cuda_replay(graph, 0), driver.fake_cuda_replay(graph, 0)
    assert [
        (mark_at(each["blame"]), "time of capture" in each["notes"][0]) for each in failures()
    ] == [("blame", True)] * 2
    good.fill_(True), values.fill_(torch.inf), driver.fake_cuda_replay(graph, 0)
    assert [report["message"] for report in failures()] == ["a check failed: the tensor is finite"]


@scenario
def predicates_broadcast_and_do_not_wait():
    configure("no_host_register")
    x, y = torch.arange(6).view(2, 3).half().to("cuda").t(), torch.tensor([9, 4]).to("cuda")
    below(x, y, slack=2)
    flush(), hold()
    before = waits()
    below(x, y)
    assert waits() == before
    release()
    (report,) = failures()
    assert report["blame"]["label"] == "2 of 6 elements fail, the first at [1, 1]"
    assert report["facts"] == ["there: x = 4, y = 4, slack = 0"]
    with pytest.raises(ValueError, match="one device"):
        below(x, y.cpu())


@scenario
def provenance_gives_the_answers_of_the_cpu():
    warnings.simplefilter("ignore")
    for name, fault in FAULTS.items():
        print(name)
        report = failure_of(fault.program, "cuda", raises=AnomalyError)
        text = str(Report.from_dict(report))
        fault.verify(report, text)
        assert fault.needs_values or fault.says in text, text
    with torchblame.detect_anomaly():
        for program in HEALTHY.values():
            program("cuda")


@scenario
def a_watched_step_waits_once():
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)).to(
        "cuda"
    )
    optimizer, x = torch.optim.SGD(model.parameters(), foreach=False), torch.ones(2, 4).to("cuda")
    counts = []
    with torchblame.detect_anomaly():
        for _ in range(3):
            model(x).square().mean().backward()
            optimizer.step()
            counts.append(waits())
    assert counts[2] - counts[1] == 1


def falls_back():
    for _ in range(2):
        with pytest.raises(CheckError):
            check(flags(1, 0))
    with pytest.raises(CheckError):
        below(torch.ones(1).to("cuda"), torch.ones(1).to("cuda"))
    failure_of(FAULTS["infinite_slope"].program, "cuda", raises=AnomalyError)


SCENARIOS["without_nvrtc"] = falls_back


@scenario
def a_launch_that_fails():
    warm()
    configure("cuLaunchKernel", 1)
    falls_back()


@scenario
def a_forked_child_leaves_driver_and_mailbox_alone():
    _, bad = warm()
    hold(), check(bad)
    if os.fork() == 0:
        check(torch.tensor(True)), flush()
        os._exit(0)
    assert os.wait()[1] == 0
    release()
    assert len(failures()) == 1


@scenario
def exits_with_a_failure_pending():
    _, bad = warm()
    hold(), check(bad, "never flushed")
    threading.Thread(target=lambda: (time.sleep(0.3), release()), daemon=True).start()


@scenario
def aborts_in_a_destructor():
    _, bad = warm()
    hold(), check(bad, "before the abort", on_fail="trap"), release(), drain(0)
    harness.ctypes.CDLL("libstdc++.so.6")._ZSt9terminatev()


if __name__ == "__main__":
    try:
        SCENARIOS[sys.argv[1]]()
    except BaseException:
        traceback.print_exc()
        sys.stdout.flush()
        os._exit(3)  # A stream may still be held.
