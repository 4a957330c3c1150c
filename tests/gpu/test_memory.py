"""A GPU's memory runs out. Each test takes a share of the card, so a real one serves as well."""

import pytest
import torch

from support import failure_of, mark_at, text_of
from support.gpu import needs_stub, stub

MIB = 2**20


def block(mebibytes):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")


def allow(mebibytes):
    torch.cuda.set_per_process_memory_fraction(mebibytes * MIB / torch.cuda.mem_get_info()[1])


def memory_failure(program):
    report = failure_of(program, raises=torch.OutOfMemoryError)
    assert report["kind"] == "out_of_memory"
    return report, report["evidence"]["memory"]


def test_a_pile_up_is_set_against_the_allocators_figures():
    def program():
        on_host = [torch.empty(64 * MIB) for _ in range(8)]
        kept = []
        while on_host:
            kept.append(block(32))  # <- blame

    allow(520)
    report, memory = memory_failure(program)
    assert "kept holds 16 tensors, 512 MiB" in report["message"], text_of(report)
    assert mark_at(report["blame"]) == "blame"
    assert memory["shortage"]["device"] == "cuda:0" and memory["shortage"]["request"] == 32 * MIB
    assert memory["found"] == memory["shortage"]["on_device"]["allocated"] == 512 * MIB


def test_the_report_allocates_nothing():
    def program():
        kept = [block(32) for _ in range(8)]
        counts.append(torch.cuda.memory_stats()["allocation.all.allocated"])
        return kept, block(2**20)

    counts = []
    _, memory = memory_failure(program)
    assert memory["cause"] == "giant_request"
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == counts[0]


@pytest.mark.parametrize(
    ("request_size", "would_fit"), [(8000, True), (11000, True), (12500, False)]
)
def test_fragmentation_is_told_from_tensors(request_size, would_fit):
    def program():
        block(8000)  # The allocator keeps this segment, and a small tensor then pins it.
        pin = block(20)
        return pin, block(request_size)

    allow(12000)
    report, memory = memory_failure(program)
    assert memory["cause"] == ("fragmentation" if would_fit else "giant_request")
    assert ("expandable_segments" in text_of(report)) == would_fit
    assert "11.7 GiB  is the limit that has been set" in text_of(report)


@needs_stub
def test_another_process_is_told_from_tensors():
    stub.configure("bytes_of_others", 79 << 30)
    report, memory = memory_failure(lambda: [block(256) for _ in range(8)])
    assert memory["cause"] == "outside_torch" and "79 GiB" in report["message"], text_of(report)


@pytest.mark.parametrize("is_lost", [False, True])
def test_what_only_torch_holds_is_not_accounted_for(is_lost):
    def program():
        leaf = torch.ones(1, device="cuda")
        holder = torch._C.Future([]) if is_lost else []
        holder.set_result(block(256)) if is_lost else holder.append(block(256))
        return leaf, holder, block(2**20)

    assert ("not accounted for" in text_of(memory_failure(program)[0])) == is_lost
