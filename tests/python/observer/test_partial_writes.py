"""A write by index, or from a sparse tensor, reads what it wrote and nothing else."""

import math
import mmap
import resource

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torchblame
from support import failure_of, mark_at

pytestmark = pytest.mark.filterwarnings("ignore:.*([Ss]parse|beta)")

ROWS, WIDTH = 4096, 1024  # A row fills one page.


def by_mask(table, ids, rows):
    mask = torch.zeros(len(table), dtype=torch.bool).index_fill_(0, ids, True)
    table[mask] = rows[ids.remainder(len(table)).argsort()]


def sparse(table, ids, rows):
    return torch.sparse_coo_tensor(ids.remainder(len(table))[None], rows, table.shape)


def spread(table, ids, rows):
    return ids.remainder(len(table))[:, None].expand_as(rows)


def columns(table):
    return torch.arange(table.shape[1])


def as_csr(table, ids, rows):
    places = torch.stack([spread(table, ids, rows), columns(table).expand_as(rows)]).flatten(1)
    return torch.sparse_coo_tensor(places, rows.flatten(), table.shape).to_sparse_csr()


WRITES = {
    "setitem": lambda t, i, r: t.__setitem__(i, r),
    "setitem of columns": lambda t, i, r: t.t().__setitem__((slice(None), i), r.t()),
    "setitem of a grid": lambda t, i, r: t.__setitem__((i[:, None], columns(t)), r),
    "setitem by mask": by_mask,
    "accumulating put": lambda t, i, r: t.index_put_((i.int(),), r, accumulate=True),
    "index_copy_": lambda t, i, r: t.index_copy_(0, i.remainder(len(t)), r),
    "index_add_": lambda t, i, r: t.index_add_(-2, i.remainder(len(t)), r),
    "index_reduce_": lambda t, i, r: t.index_reduce_(0, i.remainder(len(t)), r, "prod"),
    "index_fill_": lambda t, i, r: t.index_fill_(0, i, r.sum()),
    "scatter_": lambda t, i, r: t.scatter_(0, spread(t, i, r).contiguous(), r),
    "scatter_add_": lambda t, i, r: t.scatter_add_(0, spread(t, i, r), r),
    "put_": lambda t, i, r: t.put_(spread(t, i, r) * t.shape[1] + columns(t), r),
    "sparse add_": lambda t, i, r: t.add_(sparse(t, i, r), alpha=0.5),
    "sparse foreach": lambda t, i, r: torch._foreach_add_([t], [sparse(t, i, r)]),
    "csr add_": lambda t, i, r: t.add_(as_csr(t, i, r)),
}


def pages_touched(write):
    """Each page of a fresh mapping faults once, when it is first read or written."""
    memory = mmap.mmap(-1, ROWS * WIDTH * 4)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    table = torch.frombuffer(memory, dtype=torch.float32).view(ROWS, WIDTH)
    ids, rows = torch.tensor([7, -1, 2000]), torch.ones(3, WIDTH)
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    write(table, ids, rows)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def renorms(table, ids, _):
    torch.nn.functional.embedding(ids.remainder(len(table)), table, max_norm=1.0)


@pytest.mark.parametrize("name", [*WRITES, "max_norm"])
def test_the_rest_of_the_table_is_not_read(name):
    write = WRITES.get(name, renorms)
    with torchblame.detect_anomaly():
        pages_touched(write)
        assert pages_touched(write) < ROWS // 16
        assert pages_touched(lambda table, *_: table.add_(1)) >= ROWS


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data(), st.sampled_from(list(WRITES)), st.sampled_from([math.nan, math.inf]))
def test_a_bad_value_anywhere_in_the_write_is_followed(data, name, value):
    table = torch.ones(600, 20) if data.draw(st.booleans()) else torch.ones(20, 1200).t()[::2]
    if name == "csr add_":
        table = table.contiguous()
    ids = data.draw(st.lists(st.integers(0, 599), min_size=1, max_size=5, unique=True))
    place = data.draw(st.integers(0, len(ids) - 1)), data.draw(st.integers(0, 19))
    picks = torch.tensor([each - 600 * data.draw(st.booleans()) for each in ids])
    divisors = torch.ones(len(ids), 20)
    divisors[place] = 0

    def program():
        rows = (divisors if math.isnan(value) else 1) / divisors  # <- blame
        WRITES[name](table, picks, rows)
        torchblame.check_finite(table[ids[place[0]], place[1]])

    assert mark_at(failure_of(program, raises=torchblame.AnomalyError)["blame"]) == "blame"


def test_an_overflow_in_the_write_is_blamed_on_it():
    def program():
        table = torch.full((600, 20), 3e38) * 1
        table.index_add_(0, torch.tensor([5]), table[:1].clone())  # <- blame
        torchblame.check_finite(table * 1)

    report = failure_of(program, raises=torchblame.AnomalyError)
    assert mark_at(report["blame"]) == "blame" and "all in row 5" in report["blame"]["label"]


def test_a_clean_write_leaves_the_origins_of_other_rows():
    def program():
        table = torch.ones(600, 20)
        table[torch.tensor([300])] = torch.zeros(20).log()  # <- blame
        table[torch.tensor([1, 599])] = torch.ones(20)
        torchblame.check_finite(table)

    assert mark_at(failure_of(program)["blame"]) == "blame"


def test_a_value_that_was_overwritten_by_index_does_not_take_the_blame_for_a_later_one():
    def program():
        table, row = torch.ones(600, 20), torch.tensor([300])
        table[row] = torch.zeros(20) / 0
        table[row] = -torch.ones(20)
        table.sqrt_()  # <- blame
        torchblame.check_finite(table)

    assert mark_at(failure_of(program)["blame"]) == "blame"


def test_a_sparse_embedding_that_its_step_spoils_is_an_alarm():
    def program():
        table = torch.nn.Embedding(600, 20, sparse=True)
        (table(torch.from_numpy(np.array([3]))) * 1e30).sum().backward()
        torch.optim.SGD(table.parameters(), lr=1e30).step()  # <- blame

    report = failure_of(program, raises=torchblame.AnomalyError)
    assert mark_at(report["blame"]) == "blame" and "parameter weight" in report["message"]


@pytest.mark.parametrize("size", [10, 20_000])
@pytest.mark.parametrize("where", [3, slice(4), torch.tensor([3])], ids=["one", "slice", "index"])
def test_a_value_that_has_been_overwritten_does_not_take_the_blame_for_a_later_one(size, where):
    def program():
        buffer = torch.zeros(size)
        buffer[torch.tensor([3])] = torch.tensor([-1.0]).log()
        buffer[where] = 0
        buffer[torch.tensor([5])] = torch.tensor([-1.0]).sqrt()  # <- blame
        torchblame.check_finite(buffer * 2)

    assert mark_at(failure_of(program)["blame"]) == "blame"
