"""Memory that a running line is about to let go of, or that the exception itself has freed."""

import types

import torch

from support import failure_of, mark_at, run_watched, text_of, write_script


def result_of(step):
    if step == 1:
        raise MemoryError
    return {"scores": torch.ones(2**26)}  # <- made


def test_the_last_result_is_blamed_on_the_line_that_will_replace_it():
    def by_variable():
        for step in range(2):
            outputs = result_of(step)  # <- blame
        return outputs

    def by_attribute():
        state = types.SimpleNamespace()
        for step in range(2):
            state.outputs = result_of(step)  # <- blame

    for report in map(failure_of, [by_variable, by_attribute]):
        assert mark_at(report["blame"]) == "blame" and "still held" in report["blame"]["label"]


def test_a_result_that_its_next_line_reads_is_not_called_the_last_ones():
    def program():
        outputs = {}
        for step in range(2):
            outputs = result_of(step + 0 * len(outputs))

    assert mark_at(failure_of(program)["blame"]) == "made"


GATHERING = """
import resource
import torch

weight = torch.ones(1, requires_grad=True)

def picture():
    return (weight.expand(9 * 2**20) * 2).tanh()

picture()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 400 * 2**20, resource.RLIM_INFINITY))
pictures = [picture() for _ in range(100)]  # <- blame
"""


def test_what_an_unfinished_comprehension_held_is_counted(tmp_path):
    _, report = run_watched(write_script(tmp_path, GATHERING))
    memory = report["evidence"]["memory"]
    assert memory["cause"] == "freed" and mark_at(report["blame"]) == "blame", text_of(report)
    assert 250 * 2**20 < memory["holders"][0]["bytes"] <= 400 * 2**20
