"""For a real CUDA card: ``./run gpu``. Whatever can kill a context runs in a process of its own."""

import textwrap

import pytest
import torch

import torchblame
from support import ROOT, alarms_of, failure_of, python
from support.faults import FAULTS, HEALTHY
from torchblame import AnomalyError, CheckError, Report, check, flush

if not torch.cuda.is_available():
    pytest.exit("this suite needs a CUDA card", returncode=1)

LONG_KERNEL = 2_000_000_000  # Clock cycles.
below = torchblame.predicate(
    "template <class T> bool below(T x, T top) { return x < top; }", top=1.0
)


def in_process(source, launcher=("-m", "torchblame")):
    prelude = """
        import torch, torchblame, torch.nn.functional as F
        x, i = torch.ones(3, 4, device="cuda"), torch.tensor([0, 1, 5], device="cuda")
        good, bad = x > 0, x < 0
        torchblame.check(good); torchblame.flush()
    """
    done = python(*launcher, "/dev/stdin", input=textwrap.dedent(prelude) + source)
    assert done.returncode != 0 and "GPU path has failed" not in done.stderr, done.stderr
    return done.stderr


@pytest.fixture(autouse=True)
def no_fallback(capfd):
    yield
    assert "GPU path has failed" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("torchblame.check(bad, 'mine', 'trap'); torch.cuda.synchronize()", "a check failed: mine"),
        ("torchblame.check(bad, 'mine', 'trap'); torchblame.flush()", "must restart"),
        (
            "torch.cuda._sleep(10**9); torchblame.check(bad, 'mine')\n"
            "torch._assert_async(bad[0, 0]); x.cpu()",
            "a check failed: mine",
        ),
        ("torch._assert_async(bad[0, 0]); x.cpu()", "may be innocent"),
        ("x[i]; torchblame.check(good); torchblame.flush()", "] is 5, but"),
    ],
)
def test_the_mailbox_outlives_the_context_and_the_program(source, says):
    assert says in in_process(source)


def test_a_pending_failure_fails_the_process_at_exit():
    source = "torch.cuda._sleep(10**9); torchblame.check(bad, 'at exit')"
    assert "a check failed: at exit" in in_process(source, launcher=())


def test_a_graph_is_captured_while_ops_are_watched():
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torchblame.detect_anomaly():
        x.exp()
        with torch.cuda.graph(graph), torchblame.detect_anomaly():
            doubled = x * 2
            flush()
        graph.replay()
    assert doubled.tolist() == [2] * 8


def test_the_indices_that_the_cpu_allows_pass():
    x, ends = torch.ones(3, 4, device="cuda"), torch.tensor([0, -1], device="cuda")
    with torchblame.detect_anomaly():
        picked = x[ends].sum() + x.take(ends).sum() + x.index_fill(0, ends, 0).sum()
        loss = torch.nn.functional.nll_loss(x[:2], ends, ignore_index=-1)
    assert (picked.item(), loss.item()) == (14, -1)


def test_a_trap_stops_the_work_queued_behind_it():
    stderr = in_process(
        "torch.cuda._sleep(10**9); torchblame.check(bad, 'first', 'trap')\n"
        "torchblame.check(bad, 'behind'); x.cpu()"
    )
    assert "a check failed: first" in stderr and "a check failed: behind" not in stderr


def test_a_graph_replays_its_checks():
    x = torch.zeros(8, device="cuda")
    check(x < 1), below(x), flush()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        check(x < 1), below(x, top=2.0)
    graph.replay(), flush()
    x[5] = 1.5
    graph.replay()
    with pytest.raises(CheckError, match=r"(?s)first at \[5\].*time of capture"):
        flush()


def test_no_wait_behind_a_long_kernel_and_the_card_stays_usable():
    x = torch.arange(1 << 22, device="cuda")
    condition = x != 12345
    check(x >= 0), below(x, top=1e9), flush()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_KERNEL)
        check(condition), below(x, top=1e9)
        assert not torch.cuda.current_stream().query()
    with pytest.raises(CheckError, match=r"1 of 4194304 elements fail, the first at \[12345\]"):
        flush()
    assert x[-1].item() == (1 << 22) - 1


@pytest.mark.parametrize(
    "call",
    [
        "F.embedding(i, x)",
        "x[:, i]",
        "x[:, i.cpu()]",
        "x.index_select(0, i)",
        "x.gather(1, i[:, None])",
        "x.scatter(1, i[None], 2.0)",
        "F.nll_loss(x, i)",
    ],
)
def test_index_rules(call):
    assert "] is 5, but" in in_process(f"{call}\nx.cpu()")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FAULTS)
def test_provenance(name):
    report = failure_of(FAULTS[name].program, "cuda", raises=AnomalyError)
    text = str(Report.from_dict(report))
    FAULTS[name].verify(report, text)
    assert FAULTS[name].needs_values or FAULTS[name].says in text


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    assert alarms_of(HEALTHY[name], "cuda") == []


def test_show_costs(capfd):
    done = python(ROOT / "benchmarks/gpu.py")
    with capfd.disabled():
        print(done.stdout)
    assert done.returncode == 0, done.stderr
