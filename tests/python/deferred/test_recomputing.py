"""What recomputing may run and may trust, and when it must not run at all."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchblame
from support import alarms_of, failure_of, mark_at, pass_scanned_steps
from support.kernels import listening
from torchblame import AnomalyError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def past_the_first_steps():
    pass_scanned_steps()


def late_failure_of(program, **options):
    return failure_of(program, raises=AnomalyError, scan="at_backward", **options)


def is_certain(report):
    return report["evidence"]["birth"]["way"] == "computed"


def table_of_a_kernel():
    order = torch.full((4,), -1)
    order.numpy()[:] = [3, 2, 1, 0]  # NumPy stands in for Triton.
    return order


@pytest.mark.parametrize("name", ["index_select", "embedding_dense_backward"])
def test_no_op_is_given_the_blank_of_a_table_that_a_kernel_has_filled(name):
    def program():
        weight = torch.ones(4, 1, requires_grad=True)
        rows = F.embedding(table_of_a_kernel() + 0, weight * 1)
        (rows * 1e-30).mul(1e30).mul(1e30).sum().backward()

    def listen(*args):
        given.extend(each.min().item() for each in args if getattr(each, "dtype", 0) == torch.long)

    given = []
    with listening(name, listen):
        late_failure_of(program)
    assert given and min(given) == 0


def test_a_buffer_that_numpy_has_refilled_is_not_taken_for_what_an_op_read():
    def program(refill):
        buffer[:] = 1
        total = torch.ones(4, requires_grad=True) + x.log()
        total = total + (x - 2).sqrt()  # <- blame
        buffer[:] = refill
        total.mean().backward()

    buffer = np.ones((8, 4), "float32")
    x = torch.from_numpy(buffer)
    report = late_failure_of(lambda: program(1))
    assert is_certain(report) and mark_at(report["blame"]) == "blame"
    pass_scanned_steps()
    assert not is_certain(late_failure_of(lambda: program(-1)))


@pytest.mark.parametrize(
    ("kernel", "draw"),
    [
        ("normal_", torch.randn_like),
        ("uniform_", lambda x: torch.rand_like(x) - 0.5),
        ("bernoulli_.float", lambda x: torch.native_dropout(x, 0.5, True)[0] - 1),
    ],
)
def test_numbers_are_drawn_again_without_the_programs_generator(kernel, draw):
    def program():
        noise = draw(x)
        negatives.append(int((noise < 0).sum()))
        roots = noise.sqrt()  # <- blame
        loss = (roots + torch.ones(1, requires_grad=True)).sum()
        del noise, roots
        loss.backward()

    x, negatives, generators = torch.ones(300), [], []
    with listening(kernel, lambda *_, generator=None: generators.append(generator)):
        report = late_failure_of(program)
    assert report["blame"]["label"].startswith(f"{negatives[0]} of 300 values became NaN")
    assert [each is None for each in generators] == [True, False]


def test_a_routine_overflow_is_not_traced_and_a_lasting_one_is():
    def program(gains):
        for gain in gains:
            products.append(0)
            hidden = model(torch.ones(4, 4))
            roots = (hidden.square() * gain + gain).sqrt()  # <- blame
            scaler.scale(roots.sum()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    def count(*_):
        products[-1] += 1

    model, products = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), []
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-9), torch.amp.GradScaler("cpu")
    with listening("mm", count), listening("addmm", lambda *_, **__: count()):
        assert alarms_of(program, [1, 0, 1, 0, 0, 1], scan="at_backward") == []
    assert len(set(products)) == 1
    report = late_failure_of(lambda: program([0] * 12))
    assert is_certain(report) and mark_at(report["blame"]) == "blame"


def test_an_inf_that_a_last_update_by_hand_writes_is_harm():
    def program():
        weight = torch.ones(4, requires_grad=True)
        weight.square().mean().backward()
        with torch.no_grad():
            weight -= weight.grad / 0  # <- blame
        weight.grad = None
        kept.append(weight)

    kept = []
    assert mark_at(late_failure_of(program)["blame"]) == "blame"


def test_reads_of_bad_values_keep_the_journal_short_and_lose_no_birth():
    def program():
        logs = (-torch.ones(2, requires_grad=True)).log()  # <- blame
        for _ in range(50):
            (torch.zeros(()) / 0).item()
            lengths.append(torchblame._C.journal_length())
        logs.sum().backward()

    lengths = []
    report = late_failure_of(program)
    assert max(lengths) < 20 and is_certain(report) and mark_at(report["blame"]) == "blame"


def test_a_compiled_backward_can_free_each_input():
    def graph(_, inputs):
        storage = torch.multiprocessing.reductions.StorageWeakRef(inputs.pop().untyped_storage())
        freed.append(storage.expired())
        return []

    class Compiled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.kept = [torch.zeros(2).log()]
            torchblame.flush()  # The mask now has its mark.
            return x * 2

        @staticmethod
        def backward(context, gradient):
            torchblame._C.run_compiled(graph, None, context.kept, set())
            return gradient

    freed = []
    with torchblame.detect_anomaly(scan="at_backward"):
        Compiled.apply(torch.ones(2, requires_grad=True)).sum().backward()
    assert freed == [True]
