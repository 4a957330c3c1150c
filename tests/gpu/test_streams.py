"""Memory that another stream or a CUDA graph may still be writing."""

import torch
from torch import nn

import torchblame
from support import alarms_of, failure_of, mark_at, pass_scanned_steps
from support.gpu import keep_busy, needs_stub, stub
from torchblame import AnomalyError


def prefetched(batches):
    """Copies each batch on a second stream, into memory that has held NaN, one step ahead."""
    side, ready = torch.cuda.Stream(), None
    for batch in batches:
        torch.cuda.current_stream().wait_stream(side)
        with torch.cuda.stream(side):
            torch.full(batch.shape, torch.nan, device="cuda")
            keep_busy()
            upcoming = batch.pin_memory().to("cuda", non_blocking=True)
        if ready is not None:
            ready.record_stream(torch.cuda.current_stream())
            yield ready
        ready = upcoming


def train(signs):
    model = nn.Linear(4, 1).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for batch in prefetched(torch.full((8, 4), sign) for sign in signs):
        logs = batch.log()  # <- blame
        model(logs).sum().backward()
        optimizer.step(), optimizer.zero_grad()


def test_a_batch_that_is_on_its_way_is_not_scanned():
    pass_scanned_steps()
    assert alarms_of(train, [1.0] * 6) == []


def test_a_prefetched_batch_is_traced_once_it_has_arrived():
    pass_scanned_steps()
    report = failure_of(train, [1.0, 1.0, 1.0, -1.0, 1.0], raises=AnomalyError)
    assert mark_at(report["blame"]) == "blame" and "negative" in report["message"]


def test_a_step_on_a_stream_of_its_own_is_traced():
    def program():
        with torch.cuda.stream(torch.cuda.Stream()):
            logs = (-weight * 1).log()  # <- blame
            (logs * 2).sum().backward()

    pass_scanned_steps()
    weight = torch.ones(4, device="cuda", requires_grad=True)
    torch.cuda.synchronize()
    report = failure_of(program, raises=AnomalyError)
    assert mark_at(report["blame"]) == "blame" and "negative" in report["message"]


@needs_stub
def test_the_stub_notices_a_scan_from_the_wrong_stream():
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    x.fill_(0), torchblame.check_finite(x)

    def races_of(wait):
        with torch.cuda.stream(side):
            x.fill_(1)
        wait()
        return stub.counts_of(lambda: torchblame.check_finite(x))["races"]

    assert races_of(lambda: torch.cuda.current_stream().wait_stream(side)) == 0
    assert races_of(lambda: None) == 1
    stub.configure("races", 0)


@needs_stub
def test_the_stub_waits_at_a_kernels_first_launch_only():
    x = torch.zeros(4, device="cuda")
    side = torch.cuda.Stream()
    for is_first in (True, False):
        with torch.cuda.stream(side):
            x.fill_(1)
        torch.ones(4, device="cuda").cos()
        assert side.query() == is_first


@needs_stub
def test_results_in_the_pool_of_a_cuda_graph_are_not_scanned_later():
    def graph(_, inputs):
        storage = torch._C._construct_storage_from_data_pointer(
            pool.data_ptr(), pool.device, pool.nbytes
        )
        return [torch.empty(0, device="cuda").set_(storage, 0, (len(pool),), (1,))]

    def step():
        kept.append(torchblame._C.run_compiled(graph, None, [], set()))
        weight.sum().backward(), optimizer.step()

    pass_scanned_steps()
    pool, kept = torch.zeros(2**16, device="cuda"), []
    weight = torch.ones(2, device="cuda", requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    with torchblame.detect_anomaly():
        step()
        assert stub.counts_of(step)["bytes_read"] < pool.nbytes
